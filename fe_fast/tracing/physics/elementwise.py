"""ATen's elementwise operators, composed from the operations of an `Expression`.

Each function has the operator's signature, with a `Scalar` for each tensor and number. A boolean is 1.0 or 0.0.
"""

import math
import operator
from collections.abc import Callable

from ...core.expression_builder import Operand, Scalar


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    return condition.builder.apply("where", condition, if_true, if_false)


def _get_primitive(operation: str) -> Callable[..., Scalar]:
    return lambda x, *operands: x.builder.apply(operation, x, *operands)


sqrt, exp, log, sin, cos, tanh = map(_get_primitive, ("sqrt", "exp", "log", "sin", "cos", "tanh"))
floor, atan2, equal = map(_get_primitive, ("floor", "atan2", "equal"))


def to_boolean(x: Scalar) -> Scalar:
    return select(x, 1.0, 0.0)


def truncate(x: Scalar) -> Scalar:
    return select(x < 0.0, -floor(-x), floor(x))


def compute_maximum(a: Scalar, b: Scalar) -> Scalar:
    """The mean propagates NaN, and halves the gradient at a tie."""
    return select(a > b, a, select(b > a, b, 0.5 * a + 0.5 * b))


def compute_minimum(a: Scalar, b: Scalar) -> Scalar:
    return select(a < b, a, select(b < a, b, 0.5 * a + 0.5 * b))


def _clamp(x: Scalar, lower: Scalar | None = None, upper: Scalar | None = None) -> Scalar:
    """Propagates NaN from each operand. At a bound, the gradient goes to `x`."""
    for bound, is_outside in (lower, operator.lt), (upper, operator.gt):
        if bound is not None:
            x = select(equal(bound, bound), select(is_outside(x, bound), bound, x), bound)
    return x


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return a / b
    return floor(a / b) if rounding_mode == "floor" else truncate(a / b)


def _round_half_to_even(x: Scalar, decimals: Operand = 0.0) -> Scalar:
    factor = x.builder.apply("pow", 10.0, decimals)
    lower = floor(x * factor)
    fraction = x * factor - lower
    even = 2.0 * floor(0.5 * lower + 0.5)
    return select(fraction < 0.5, lower, select(fraction > 0.5, lower + 1.0, even)) / factor


def _compute_sigmoid(x: Scalar) -> Scalar:
    """Neither the value nor the derivative overflows."""
    exponential = exp(select(x < 0.0, x, -x))
    return select(x < 0.0, exponential, 1.0) / (1.0 + exponential)


def _compute_log1p(x: Scalar) -> Scalar:
    """Subtracts the rounding error of 1 + x where it matters."""
    total = 1.0 + x
    return log(total) - select(abs(x) < 0.5, (total - 1.0 - x) / total, 0.0)


def _compute_expm1(x: Scalar) -> Scalar:
    return tanh(0.5 * x) * (exp(x) + 1.0)


def _compute_cosh(x: Scalar) -> Scalar:
    return 0.5 * (exp(x) + exp(-x))


def _compute_asinh(x: Scalar) -> Scalar:
    sign = select(x < 0.0, -1.0, 1.0)
    return sign * _compute_log1p(sign * x + x * x / (1.0 + sqrt(1.0 + x * x)))


def _compute_softplus(x: Scalar, beta: Operand = 1.0, threshold: Operand = 20.0) -> Scalar:
    return select(x * beta > threshold, x, _compute_log1p(exp(x * beta)) / beta)


def _compute_elu(x: Scalar, alpha: Operand = 1.0, scale: Operand = 1.0, input_scale: Operand = 1.0) -> Scalar:
    return select(x > 0.0, x, _compute_expm1(x * input_scale) * alpha) * scale


def _compute_hardtanh(x: Scalar, lower: Operand = -1.0, upper: Operand = 1.0) -> Scalar:
    return select(x <= lower, lower, select(x >= upper, upper, x))


def _compute_sign(x: Scalar) -> Scalar:
    return (x > 0.0) - (x < 0.0)


ELEMENTWISE_OPS: dict[str, Callable[..., Operand]] = {
    "add": lambda a, b, alpha=1.0: a + b * alpha,
    "sub": lambda a, b, alpha=1.0: a - b * alpha,
    "rsub": lambda a, b, alpha=1.0: b - a * alpha,
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "reciprocal": lambda x: 1.0 / x,
    "pow": operator.pow,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": _compute_expm1,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": _compute_log1p,
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "asin": lambda x: atan2(x, sqrt((1.0 - x) * (1.0 + x))),
    "acos": lambda x: atan2(sqrt((1.0 - x) * (1.0 + x)), x),
    "atan": lambda x: atan2(x, 1.0),
    "atan2": atan2,
    "sinh": lambda x: tanh(x) * _compute_cosh(x),
    "cosh": _compute_cosh,
    "tanh": tanh,
    "asinh": _compute_asinh,
    "acosh": lambda x: log(x + sqrt((x - 1.0) * (x + 1.0))),
    "atanh": lambda x: 0.5 * (_compute_log1p(x) - _compute_log1p(-x)),
    "sigmoid": _compute_sigmoid,
    "softplus": _compute_softplus,
    "elu": _compute_elu,
    "relu": lambda x: select(x <= 0.0, 0.0, x),
    "leaky_relu": lambda x, slope=0.01: select(x > 0.0, x, x * slope),
    "hardtanh": _compute_hardtanh,
    "abs": abs,
    "sign": _compute_sign,
    "sgn": _compute_sign,
    "copysign": lambda a, b: select(b < 0.0, -abs(a), abs(a)),
    "heaviside": lambda x, value: select(x, x > 0.0, value),
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": truncate,
    "round": _round_half_to_even,
    "floor_divide": lambda a, b: floor(a / b),
    "remainder": lambda a, b: a - b * floor(a / b),
    "fmod": lambda a, b: a - b * truncate(a / b),
    "minimum": compute_minimum,
    "maximum": compute_maximum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, upper: _clamp(x, None, upper),
    "where": select,
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": equal,
    "ne": lambda a, b: equal(equal(a, b), 0.0),
    "isnan": lambda x: equal(equal(x, x), 0.0),
    "isinf": lambda x: equal(abs(x), math.inf),
    "logical_not": lambda x: equal(x, 0.0),
    "logical_and": lambda a, b: select(a, to_boolean(b), 0.0),
    "logical_or": lambda a, b: select(a, 1.0, to_boolean(b)),
    "logical_xor": lambda a, b: select(a, equal(b, 0.0), to_boolean(b)),
    "copy": lambda destination, source, non_blocking=False: source,
    "_to_copy": lambda x, **options: x,
    "conj_physical": lambda x: x,
    "fill": lambda destination, value: value,
    "zero": lambda destination: 0.0,
}
