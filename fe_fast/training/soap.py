"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each layer's gradient covariances, batched over the nets.

Fitting dynamics is a smooth, ill-conditioned regression, on which it ends far lower than Adam in equal time.
"""

from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import cpp_soap
from ..core.architecture import Architecture
from ..ops.grouped_mlp import GroupedMLP

MOMENTUM = 0.95
WARM_UP_STEPS = 10  # each of them updates the eigenbases
AVERAGED_FRACTION = 0.2  # of the steps so far; a longer `Averaging` than the default is phased in at this rate
# Just after an update the variances describe the old basis, and an unclipped direction could be far too large.
MAX_DIRECTION = 3
# Relative to a layer's largest gradient. Eigenvectors are arbitrary below it, and rounding would decide whole steps.
NOISE_FLOOR, MIN_DENOMINATOR = 1e-5, 1e-12


class Averaging(NamedTuple):
    """In steps."""

    time_constant: int  # of the variances and covariances
    eigenbasis_interval: int


# A small batch has noisier gradients. Longer averages make up for that, and their eigenbases stay valid for longer.
DEFAULT_AVERAGING, SMALL_BATCH_AVERAGING = Averaging(20, 20), Averaging(100, 50)


class LayerState(NamedTuple):
    """For a layer with m outputs and n - 1 inputs. The bias is the last column of its matrix."""

    left: Tensor  # [k, m, m], eigenvectors as columns
    right: Tensor  # [k, n, n]
    left_covariance: Tensor
    right_covariance: Tensor
    momentum: Tensor  # [k, m, n]
    variance: Tensor  # [k, m, n], in the eigenbases


class SoapState(NamedTuple):
    """Each row holds one net's `LayerState`s, flattened and in order. A step never writes to it."""

    bases: Tensor  # each layer's first two fields
    averages: Tensor  # the other four


class StepSizes(NamedTuple):
    """What changes from step to step. `take_step` takes these as one tensor on the device."""

    learning_rate: float
    weight_factor: float  # from the weight decay
    decay: float  # of the variances and covariances
    bias_correction: float


class SOAP(torch.optim.Optimizer):
    """For a `GroupedMLP` whose layers all have biases. The state has "step", and the tensors of `name_tensors`.

    `train` calls the functions below instead, because creating any `Optimizer` takes a second to import the compiler.
    """

    def __init__(self, net: GroupedMLP, lr: float) -> None:
        if not all(net.architecture.bias):
            raise ValueError(f"SOAP needs a bias in every layer, got bias={list(net.architecture.bias)}")
        super().__init__([net.weight], {"lr": lr, "architecture_key": net.architecture.key})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            architecture = Architecture.from_key(group["architecture_key"])
            (weight,) = group["params"]
            if weight.grad is None:
                continue
            step = self.state[weight].get("step", 0)
            state = restore_state(architecture, weight, self.state[weight])
            step_sizes = weight.new_tensor(get_step_sizes(step, DEFAULT_AVERAGING, group["lr"]))
            if is_eigenbasis_step(step, DEFAULT_AVERAGING):
                state = update_eigenbases(architecture, weight.grad, state, step_sizes)
            updated_weight, state = take_step(architecture, weight, weight.grad, state, step_sizes)
            self.state[weight] = {**name_tensors(architecture, state), "step": step + 1}
            weight.copy_(updated_weight)
        return loss


def name_tensors(architecture: Architecture, state: SoapState) -> dict[str, Tensor]:
    """Views of the state, under the names "LAYER.FIELD"."""
    layers = enumerate(unpack_state(architecture, state))
    return {f"{index}.{name}": tensor for index, layer in layers for name, tensor in layer._asdict().items()}


def restore_state(architecture: Architecture, weight: Tensor, tensors: dict[str, Tensor]) -> SoapState:
    """From the result of `name_tensors`. Without any tensors, it is the state before the first step."""
    layers = []
    for index, shapes in enumerate(_list_shapes(architecture, len(weight))):
        parts = []
        for name, shape in zip(LayerState._fields, shapes, strict=True):
            tensor = tensors[f"{index}.{name}"] if tensors else weight.new_zeros(shape)
            if tensor.shape != shape:
                raise ValueError(f"SOAP's state {index}.{name} must have shape {list(shape)}, got {list(tensor.shape)}")
            parts.append(tensor.to(weight))
        layers.append(LayerState(*parts))
    return SoapState(_pack_tensors([layer[:2] for layer in layers]), _pack_tensors([layer[2:] for layer in layers]))


def is_eigenbasis_step(step: int, averaging: Averaging) -> bool:
    """Whether `update_eigenbases` must precede this step."""
    is_phased_in = AVERAGED_FRACTION * step >= averaging.time_constant
    interval = (averaging if is_phased_in else DEFAULT_AVERAGING).eigenbasis_interval
    return step < WARM_UP_STEPS or step % interval == 0


def get_step_sizes(step: int, averaging: Averaging, learning_rate: float, weight_factor: float = 1) -> StepSizes:
    """The time constant leaves the default only when the bias correction for the default is close to 1."""
    default = DEFAULT_AVERAGING.time_constant
    time_constant = min(max(AVERAGED_FRACTION * step, default), averaging.time_constant)
    bias_correction = (1 - (1 - 1 / default) ** (step + 1)) ** 0.5 / (1 - MOMENTUM ** (step + 1))
    return StepSizes(learning_rate, weight_factor, 1 - 1 / time_constant, bias_correction)


def update_eigenbases(architecture: Architecture, gradient: Tensor, state: SoapState, step_sizes: Tensor) -> SoapState:
    """To those of the covariances that include `gradient`. This waits for the device."""
    pairs = zip(_split_layers(architecture, gradient), unpack_state(architecture, state), strict=True)
    _, _, decay, _ = step_sizes.unbind()
    covariances = [_update_covariances(matrix, layer, 1 - decay) for matrix, layer in pairs]
    bases = [[_compute_eigenvectors(left), _compute_eigenvectors(right)] for left, right in covariances]
    return state._replace(bases=_pack_tensors(bases))


def take_step(
    architecture: Architecture,
    weight: Tensor,
    gradient: Tensor,
    state: SoapState,
    step_sizes: Tensor,
    loss: Tensor | None = None,
) -> tuple[Tensor, SoapState]:
    """The next weights and state. If `loss` is not finite the weights stay as they are, and the state is invalid."""
    if cpp_soap.supports_soap(weight):
        updated_weight, averages = cpp_soap.take_soap_step(
            architecture,
            weight,
            gradient,
            *state,
            momentum_decay=MOMENTUM,
            noise_floor=NOISE_FLOOR,
            min_denominator=MIN_DENOMINATOR,
            max_direction=MAX_DIRECTION,
            **StepSizes(*step_sizes.tolist())._asdict(),
        )
        is_valid = loss is None or isfinite(loss.item())
        return updated_weight if is_valid else weight, SoapState(state.bases, averages)

    learning_rate, weight_factor, decay, bias_correction = step_sizes.unbind()
    directions, layer_averages = [], []
    for matrix, layer in zip(_split_layers(architecture, gradient), unpack_state(architecture, state), strict=True):
        direction, layer = _compute_layer_direction(matrix, layer, 1 - decay, bias_correction)
        directions.append((direction[..., :-1], direction[..., -1]))
        layer_averages.append(layer[2:])
    updated_weight = (weight - learning_rate * _pack_tensors(directions)) * weight_factor
    if loss is not None:
        updated_weight = torch.where(loss.isfinite(), updated_weight, weight)
    return updated_weight, SoapState(state.bases, _pack_tensors(layer_averages))


def _list_shapes(architecture: Architecture, k: int) -> list[list[tuple[int, int, int]]]:
    """Of the fields of each `LayerState`."""
    sizes = [(layer.outputs, layer.inputs + 1) for layer in architecture.layers]
    return [[(k, m, m), (k, n, n), (k, m, m), (k, n, n), (k, m, n), (k, m, n)] for m, n in sizes]


def _pack_tensors(layers: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.cat([tensor.flatten(1) for layer in layers for tensor in layer], dim=1)


def unpack_state(architecture: Architecture, state: SoapState) -> list[LayerState]:
    def unpack(rows: Tensor, layer_shapes: list[list[tuple[int, int, int]]]) -> list[list[Tensor]]:
        parts = iter(rows.split([m * n for shapes in layer_shapes for _, m, n in shapes], dim=1))
        return [[next(parts).view(shape) for shape in shapes] for shapes in layer_shapes]

    layer_shapes = _list_shapes(architecture, len(state.bases))
    bases = unpack(state.bases, [shapes[:2] for shapes in layer_shapes])
    averages = unpack(state.averages, [shapes[2:] for shapes in layer_shapes])
    return [LayerState(*first, *rest) for first, rest in zip(bases, averages, strict=True)]


def _split_layers(architecture: Architecture, gradient: Tensor) -> list[Tensor]:
    """Each layer's `[k, outputs, inputs + 1]`, with the bias as its last column."""
    matrices = []
    for matrix, bias in architecture.split(gradient):
        assert bias is not None
        matrices.append(torch.cat([matrix, bias[..., None]], dim=-1))
    return matrices


def _update_covariances(gradient: Tensor, state: LayerState, fraction: Tensor) -> tuple[Tensor, Tensor]:
    left_covariance = state.left_covariance.lerp(gradient @ gradient.mT, fraction)
    right_covariance = state.right_covariance.lerp(gradient.mT @ gradient, fraction)
    return left_covariance, right_covariance


def _compute_layer_direction(
    gradient: Tensor, state: LayerState, fraction: Tensor, bias_correction: Tensor
) -> tuple[Tensor, LayerState]:
    left, right = state.left, state.right
    momentum = state.momentum.lerp(gradient, 1 - MOMENTUM)
    variance = state.variance.lerp((left.mT @ gradient @ right).square(), fraction)
    denominator = variance.sqrt()
    denominator += NOISE_FLOOR * denominator.amax((-2, -1), keepdim=True) + MIN_DENOMINATOR
    rotated_direction = (left.mT @ momentum @ right) * bias_correction / denominator
    direction = left @ rotated_direction.clamp(-MAX_DIRECTION, MAX_DIRECTION) @ right.mT
    return direction, LayerState(left, right, *_update_covariances(gradient, state, fraction), momentum, variance)


def _compute_eigenvectors(covariance: Tensor) -> Tensor:
    """In float64 on the CPU: these matrices are small, and too near singular for float32's solver to converge.

    The solver would raise for a non-finite gradient, whose step the caller discards.
    """
    return torch.linalg.eigh(covariance.cpu().double().nan_to_num(0, 0, 0)).eigenvectors.to(covariance)
