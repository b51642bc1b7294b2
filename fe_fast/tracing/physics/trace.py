"""`trace_physics`: calls the function, extracts one sample's expression, and verifies it numerically."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...backends.pure_torch_expression import evaluate_expression
from ...core.expression import MAX_NODE_COUNT, Expression
from ...core.expression_builder import ExpressionBuilder
from ..tracer import UnsupportedModel
from .interpreter import ConversionGuard, Interpreter, PromotionMode, raise_untraceable

# The sizes differ, so a function that depends on the batch size fails verification.
TRACE_BATCH_SIZE = 7
VERIFICATION_BATCH_SIZE = 61
# Relative. The function may round to float32, as an assignment to `torch.zeros(...)` does.
VERIFICATION_TOLERANCE = 1e-4


def trace_physics(function: Callable[..., Tensor], state_dim: int, control_dim: int) -> Expression:
    """Traces `function(x, u)`, from `[..., state_dim]` and `[..., control_dim]` to `[..., state_dim]`.

    With `control_dim=0` it may also be `function(x)`. The inputs of the result are x, then u. Tensors and numbers that
    the function reads become constants.

    Raises:
        UnsupportedModel: If the function is not a fixed, supported computation on each sample.
    """
    if not callable(function):
        raise TypeError(f"physics must be a function of (x, u), got {type(function).__name__}")
    argument_count = 2 if control_dim or _requires_controls(function) else 1

    def split_arguments(inputs: Tensor) -> list[Tensor]:
        return [part.clone() for part in inputs.split([state_dim, control_dim], dim=-1)[:argument_count]]

    def call_function(inputs: Tensor) -> Tensor:
        arguments = split_arguments(inputs)
        try:
            result = function(*arguments)
        except UnsupportedModel:
            raise
        except Exception as error:  # the user's code can raise any type
            shapes = [list(argument.shape) for argument in arguments]
            raise UnsupportedModel(f"cannot trace physics: it fails on inputs of shapes {shapes}: {error!r}") from error
        _validate_result(result, [len(inputs), state_dim])
        return result

    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        inputs = _sample_inputs(TRACE_BATCH_SIZE, state_dim + control_dim, generator)
        expression = _trace_sample(call_function, inputs)
        inputs = _sample_inputs(VERIFICATION_BATCH_SIZE, state_dim + control_dim, generator)
        _verify_expression(expression, call_function, inputs)
    return expression


def _requires_controls(function: Callable[..., Tensor]) -> bool:
    """Whether `function` cannot be called with x alone."""
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in function, such as torch.sin, has no signature
        pass
    return False


def _validate_result(result: Any, expected_shape: list[int]) -> None:
    if not isinstance(result, Tensor):
        raise_untraceable(f"it must return a tensor, got {type(result).__name__}. Use torch.stack([...], dim=-1).")
    if list(result.shape) != expected_shape:
        raise_untraceable(
            f"for x of shape {expected_shape} it must return that shape, got {list(result.shape)}. "
            "Index with x[..., i], and stack with dim=-1."
        )


def _sample_inputs(batch_size: int, n_inputs: int, generator: torch.Generator) -> Tensor:
    """Rows of magnitudes from 0.1 to 10. Every other row is positive, and so in the domain of sqrt and log."""
    inputs = torch.randn(batch_size, n_inputs, generator=generator, dtype=torch.float64, device="cpu")
    inputs[::2].abs_()
    return inputs * torch.logspace(-1, 1, batch_size, dtype=torch.float64, device="cpu")[:, None]


def _trace_sample(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Expression:
    """Traces the whole batch, to detect a dependency between samples, and returns the first sample's expression."""
    batch_size, n_inputs = inputs.shape
    batch_builder = ExpressionBuilder(batch_size * n_inputs)
    interpreter = Interpreter(batch_builder)
    interpreter.write(inputs, np.array(batch_builder.inputs, dtype=object).reshape(batch_size, n_inputs))
    with ConversionGuard(interpreter), interpreter:
        result = function(inputs).clone()  # the operator checks a result that no other one has read
    outputs = interpreter.read(result)

    dependencies = batch_builder.build(list(outputs.flat)).find_dependencies()
    for (sample, column), input_indices in zip(np.ndindex(outputs.shape), dependencies, strict=True):
        if any(index // n_inputs != sample for index in input_indices):
            raise_untraceable(
                f"output {column} of one sample depends on another sample of the batch. "
                "Index with x[..., i], and pass dim=-1 to reductions such as sum, mean and norm."
            )

    first_sample = batch_builder.build(list(outputs[0]))
    builder = ExpressionBuilder(n_inputs)
    values = builder.inline(first_sample, builder.inputs * batch_size)
    expression = builder.build([values[index] for index in first_sample.outputs])
    if len(expression.nodes) > MAX_NODE_COUNT:
        raise_untraceable(f"it has {len(expression.nodes)} scalar operations, and the limit is {MAX_NODE_COUNT}")
    return expression


def _verify_expression(expression: Expression, function: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
    with PromotionMode():
        expected, repeated = (function(inputs).detach().to(inputs, copy=True) for _ in range(2))
    if not torch.allclose(expected, repeated, rtol=1e-12, atol=0, equal_nan=True):
        raise_untraceable("two calls on the same inputs give different results, so it is random or has state")
    actual = evaluate_expression(expression, inputs)
    for column, input_indices in enumerate(expression.find_dependencies()):
        if not input_indices and actual[0, column].isnan():
            raise_untraceable(f"output {column} is always NaN, or is never assigned")

    # The expression takes 0 * NaN as 0, so it can be finite where the function is not.
    is_finite = expected.isfinite()
    typical_magnitude = expected.abs().where(is_finite, torch.nan).nanmedian(dim=0).values
    tolerance = VERIFICATION_TOLERANCE * (expected.abs() + typical_magnitude) + 1e-10
    mismatches = (is_finite & ~((actual - expected).abs() <= tolerance)).nonzero().tolist()
    if mismatches:
        sample, column = mismatches[0]
        raise_untraceable(
            f"at (x, u) = {inputs[sample].tolist()}, output {column} is {expected[sample, column]:.6g}, but the trace "
            f"gives {actual[sample, column]:.6g}. It must use only torch operations, and treat all samples alike."
        )
