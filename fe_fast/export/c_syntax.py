"""Numbers, arrays, text and expression graphs as C99 source."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.expression import Expression

_LINE_LENGTH = 120
_OPERATION_FORMATS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "powf({}, {})",
    "atan2": "atan2f({}, {})",
    "abs": "fabsf({})",
    **{name: name + "f({})" for name in ("floor", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    "less": "{} < {} ? 1.0f : 0.0f",
    "less_equal": "{} <= {} ? 1.0f : 0.0f",
    "equal": "{} == {} ? 1.0f : 0.0f",
    "where": "{} != 0 ? {} : {}",
}


def format_double(value: float) -> str:
    """In hexadecimal, which every compiler reads exactly."""
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return re.sub(r"\.?0*p", "p", float(value).hex())


def format_float(value: float) -> str:
    """The nearest float32."""
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    return format_double(rounded) + ("f" if math.isfinite(rounded) else "")


def format_integer(value: int) -> str:
    return str(int(value))


def format_macros(values: Mapping[str, Any], format_value: Callable[[Any], str]) -> str:
    return "\n".join(f"#define {name} ({format_value(value)})" for name, value in values.items())


def format_array(declaration: str, values: Any, format_value: Callable[[Any], str]) -> str:
    """`declaration` has the type and the name, and `values` has one or two axes."""
    array = np.asarray(values)
    if array.ndim == 1:
        return f"{declaration}[{len(array)}] = {_format_list(array, format_value, '')};"
    rows = "".join(f"    {_format_list(row, format_value, '    ')},\n" for row in array)
    return f"{declaration}[{len(array)}][{array.shape[1]}] = {{\n{rows}}};"


def format_struct_array(declaration: str, rows: Sequence[Sequence[int]]) -> str:
    """An array of structs whose members are integers."""
    return format_array(declaration, range(len(rows)), lambda index: _format_list(rows[index], format_integer, ""))


def _format_list(values: Any, format_value: Callable[[Any], str], indent: str) -> str:
    text = ", ".join(map(format_value, values))
    lines = textwrap.wrap(text, _LINE_LENGTH - len(indent) - 4, break_on_hyphens=False)
    if len(lines) == 1:
        return f"{{{text}}}"
    return "{\n" + "".join(f"{indent}    {line}\n" for line in lines) + indent + "}"


def quote_for_comment(value: Any) -> str:
    """As one line of ASCII JSON that holds no comment delimiter and no trigraph."""
    return json.dumps(value).replace("*", r"\u002a").replace("?", r"\u003f")


def format_accumulation(expression: Expression, targets: Sequence[str]) -> list[str]:
    """Statements that evaluate `expression` at the array `variables`, and add each output to its target."""
    names = [f"variables[{index}]" for index in range(expression.n_inputs)]
    statements = []
    for operation, operands, constant in expression.nodes[expression.n_inputs :]:
        if operation == "constant":
            value = format_float(constant)
        else:
            value = _OPERATION_FORMATS[operation].format(*(names[operand] for operand in operands))
        names.append(f"v{len(names)}")
        statements.append(f"const float {names[-1]} = {value};")
    outputs = zip(targets, expression.outputs, strict=True)
    return statements + [f"{target} += {names[output]};" for target, output in outputs]
