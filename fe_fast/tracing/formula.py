"""Extracts one net, and the Runge-Kutta method that calls it if there is one, from a traced polynomial."""

from typing import NamedTuple

from torch import nn

from ..core.architecture import Architecture
from ..core.tableaus import Tableau
from .tracer import Concatenation, Monomial, NetCall, Polynomial, Tracer, UnsupportedModel, get_single_variable

# The source of a net's input is the index of a segment of the forward pass's arguments, or TIME.
TIME = -1
STATE = 0
_STATE_POLYNOMIAL: Polynomial = {(STATE,): 1.0}

# The (source, width) of each input, in the order of the first layer's columns.
InputLayout = tuple[tuple[int, int], ...]


class Formula(NamedTuple):
    """The structure that all nets of one basis must share."""

    architecture: str  # an `Architecture.key`
    inputs: InputLayout
    tableau: str | None = None  # a `Tableau.key`; None for a plain evaluation
    dt_index: int | None = None  # the step size's segment; None if it is a constant, and so folded into the tableau
    adds_state: bool = False  # whether the result is the next state rather than the increment
    outputs: tuple[int, ...] = (STATE,)  # the result's segments: STATE is computed, and the others are copied


class _Stage(NamedTuple):
    inputs: InputLayout
    tableau_row: list[float]
    node: float | None  # the tableau's c; None if time is not an input of the net


def find_state_segment(tracer: Tracer, result: Polynomial | Concatenation) -> int:
    """Returns the segment that is the state of the step that computes `result`, or STATE if none is a candidate."""
    parts = result.parts if isinstance(result, Concatenation) else (result,)
    variables = sorted(set().union(*(_find_call_variables(tracer, part) for part in parts)))
    calls = [tracer.calls[variable - tracer.n_segments] for variable in variables]
    inputs = [part for call in calls for part in call.inputs.parts]
    # The state is what the stages are added to. An Euler increment has no such sum, and any input of its width serves.
    sums = [part for part in (*parts, *inputs) if _find_call_variables(tracer, part)]
    candidates = [index for part in sums for index in range(tracer.n_segments) if (index,) in part]
    input_segments = [index for index in range(tracer.n_segments) if {(index,): 1.0} in inputs]
    last_weight = calls[0].layers[-1][0] if calls else None
    if last_weight is not None and last_weight.ndim > 1:
        candidates += [index for index in input_segments if tracer.segments[index].width == last_weight.shape[-2]]
    is_evaluation = isinstance(result, dict) and tracer.get_net_call(result) is not None
    return [*([] if is_evaluation else candidates), *input_segments, STATE][0]


def extract_formula(tracer: Tracer, result: Polynomial | Concatenation) -> tuple[Formula, list[nn.Parameter]]:
    """Returns the formula and the Parameters of the net that computes `result`.

    The message of an `UnsupportedModel` has no subject: the caller prefixes it with the net's index.
    """
    if isinstance(result, Concatenation):
        steps = [part for part in result.parts if _find_call_variables(tracer, part)]
        copied_segments = [get_single_variable(part) for part in result.parts if part not in steps]
        if len(steps) != 1 or None in copied_segments or STATE in copied_segments:
            raise UnsupportedModel("returns a concatenation that is not one net's result and columns of the arguments")
        formula, parameters = extract_formula(tracer, steps[0])
        outputs = tuple(STATE if part in steps else get_single_variable(part) or STATE for part in result.parts)
        return formula._replace(outputs=outputs), parameters

    stage_variables = sorted(_find_call_variables(tracer, result))
    if not stage_variables:
        raise UnsupportedModel("has no linear layer")
    calls = [tracer.calls[variable - tracer.n_segments] for variable in stage_variables]
    first_call = calls[0]
    if not all(_is_same_net(call, first_call) for call in calls[1:]):
        raise UnsupportedModel("is not a single sequence of alternating linear layers and activations")
    parameters = _get_parameters(first_call)
    architecture_key = _build_architecture(first_call).key

    if len(calls) == 1 and get_single_variable(result) == stage_variables[0]:
        stage = _extract_stage(first_call.inputs, earlier_variables=[], dt_monomial=())
        if stage.node is None:
            return Formula(architecture_key, stage.inputs), parameters

    # A Runge-Kutta step is [state +] sum_i b_i * dt * stage_i.
    dt_monomial = _find_dt_monomial(tracer, result, stage_variables)
    b, remainder = _split_stage_terms(result, stage_variables, dt_monomial)
    stages = [_extract_stage(call.inputs, stage_variables[:index], dt_monomial) for index, call in enumerate(calls)]
    adds_state = remainder == _STATE_POLYNOMIAL
    has_other_terms = bool(remainder) and not adds_state
    input_layouts = {stage.inputs for stage in stages}
    if has_other_terms or len(input_layouts) > 1:
        raise UnsupportedModel("is not an explicit Runge-Kutta step")

    rows = [stage.tableau_row for stage in stages]
    nodes = [stage.node or 0.0 for stage in stages]
    tableau = Tableau(rows, b, nodes)
    dt_index = dt_monomial[0] if dt_monomial else None
    return Formula(architecture_key, stages[0].inputs, tableau.key, dt_index, adds_state), parameters


def _find_call_variables(tracer: Tracer, polynomial: Polynomial) -> set[int]:
    """Returns the variables of the net calls that `polynomial` depends on, directly or through another call."""
    call_variables: set[int] = set()
    pending = [polynomial]
    while pending:
        variables = {variable for monomial in pending.pop() for variable in monomial}
        for variable in variables - call_variables:
            if variable >= tracer.n_segments:
                call_variables.add(variable)
                pending += tracer.calls[variable - tracer.n_segments].inputs.parts
    return call_variables


def _get_parameters(call: NetCall) -> list[nn.Parameter]:
    return [parameter for layer in call.layers for parameter in layer if parameter is not None]


def _is_same_net(call: NetCall, other_call: NetCall) -> bool:
    parameter_ids = list(map(id, _get_parameters(call)))
    other_parameter_ids = list(map(id, _get_parameters(other_call)))
    return parameter_ids == other_parameter_ids and call.activations == other_call.activations


def _build_architecture(call: NetCall) -> Architecture:
    if call.ends_with_activation:
        raise UnsupportedModel(f"ends with {call.activations[-1]}, not with a linear layer")
    if len(set(call.activations)) > 1:
        raise UnsupportedModel(f"mixes the activations {list(call.activations)}")
    weights = [weight for weight, _ in call.layers]
    for index, weight in enumerate(weights):
        if weight.ndim < 2:
            raise UnsupportedModel(f"layer {index}: expected weight.ndim >= 2, got {weight.ndim}")
    layer_sizes = [weights[0].shape[-1], *(weight.shape[-2] for weight in weights)]
    activation = call.activations[0] if call.activations else "tanh"  # a single layer never applies it
    has_bias = [bias is not None for _, bias in call.layers]
    return Architecture(layer_sizes, activation, has_bias)


def _find_dt_monomial(tracer: Tracer, result: Polynomial, stage_variables: list[int]) -> Monomial:
    """Returns what multiplies the stages in `result`: one argument other than the state, or () for a constant."""
    dt_monomial: Monomial = ()
    for monomial in result:
        # Monomials are sorted and calls are numbered after the arguments, so a stage is the last factor.
        if monomial and monomial[-1] in stage_variables:
            dt_monomial = monomial[:-1]
            break
    has_only_arguments = all(STATE < variable < tracer.n_segments for variable in dt_monomial)
    if len(dt_monomial) > 1 or not has_only_arguments:
        raise UnsupportedModel("multiplies its net's output by a value that is not a step size")
    return dt_monomial


def _split_stage_terms(
    polynomial: Polynomial, stage_variables: list[int], dt_monomial: Monomial
) -> tuple[list[float], Polynomial]:
    """Returns the coefficient of dt * stage for each stage, and the remaining terms."""
    remainder = dict(polynomial)
    coefficients = [remainder.pop((*dt_monomial, variable), 0.0) for variable in stage_variables]
    return coefficients, remainder


def _extract_stage(inputs: Concatenation, earlier_variables: list[int], dt_monomial: Monomial) -> _Stage:
    """Classifies each input of a net call as the stage's state, the time or an argument."""
    layout = []
    tableau_row = None
    node = None
    for part, width in zip(inputs.parts, inputs.widths, strict=True):
        coefficients, remainder = _split_stage_terms(part, earlier_variables, dt_monomial)
        is_multiple_of_dt = set(part) <= {dt_monomial}
        variable = get_single_variable(part)
        if remainder == _STATE_POLYNOMIAL and tableau_row is None:
            source = STATE
            tableau_row = coefficients
        elif is_multiple_of_dt and width == 1 and node is None:
            source = TIME
            node = part.get(dt_monomial, 0.0)
        elif variable is not None and variable not in (STATE, *earlier_variables):
            source = variable
        else:
            raise UnsupportedModel("passes its net an input that is not the time, a stage's state or an argument")
        layout.append((source, width))
    if tableau_row is None:
        raise UnsupportedModel("does not pass the state to its net")
    return _Stage(tuple(layout), tableau_row, node)
