"""The units that the nets work in, taken from the training data so that the data's own do not matter."""

from collections.abc import Callable, Sequence
from math import inf, pi, tau
from typing import Self

import torch
from torch import Tensor, nn

from ..backends.pure_torch import get_widest_float
from ..core.architecture import COSINE, SINE
from ..data.trajectories import Trajectories
from ..data.variogram import Rates, measure_rates
from .calibration import Calibration

# Inputs are divided by this many standard deviations, which starts the nets in their smooth range.
STD_MULTIPLE = 2
# Further training is refused on data whose spread differs from the scales by more than these factors.
MIN_SPREAD, MAX_SPREAD, MAX_TIME_RATIO = 1 / 100, 20, 30
MAX_STEP_RATIO = 12
_WIDE_BUFFERS = ("center", "scale", "time")


class Scaling(nn.Module):
    """States and controls are shifted and scaled. One unit of time moves the scaled state by about 1, and `gain`
    then brings each dimension's rate to about 1 for the nets.

    Quantities with a unit are kept in float64, so that the nets get the same float32 numbers whatever the units are.
    """

    center: Tensor  # [d + m]
    scale: Tensor  # [d + m]
    time: Tensor
    gain: Tensor  # [d]
    is_fitted: Tensor
    ignored: Sequence[int] = ()  # states that the nets do not see

    def __init__(self, d: int, m: int, features: Sequence[tuple[int, int]], ignored: Sequence[int] = ()) -> None:
        super().__init__()
        self.d, self.ignored = d, ignored
        # A shift would change what a power means, and a scale would change a period.
        self._unshifted = [source for source, power in features if power != 1]
        self._unscaled = [source for source, power in features if power in (SINE, COSINE)]
        self.angles = sorted({source for source in self._unscaled if source < d})
        dtype = get_widest_float(torch.get_default_device())
        self.register_buffer("center", torch.zeros(d + m, dtype=dtype))
        self.register_buffer("scale", torch.ones(d + m, dtype=dtype))
        self.register_buffer("time", torch.ones((), dtype=dtype))
        self.register_buffer("gain", torch.ones(d))
        self.register_buffer("is_fitted", torch.tensor(False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting a model, as in `model.float()`, moves the quantities with a unit and leaves their precision."""
        wide_buffers = {name: self._buffers[name] for name in _WIDE_BUFFERS}
        self._buffers.update(dict.fromkeys(_WIDE_BUFFERS))
        super()._apply(fn, recurse)
        device = self.gain.device
        for name, tensor in wide_buffers.items():
            assert tensor is not None
            self._buffers[name] = fn(tensor) if tensor.is_meta else tensor.to(device, get_widest_float(device))
        return self

    @torch.no_grad()
    def fit_units(self, data: Trajectories, max_state: float = inf) -> None:
        """The scale of a state is widened until none of its scaled values exceeds `max_state`."""
        center, scale, _ = self._measure_inputs(data)
        rates = self._measure_rates(data, scale).rates
        speed = self._get_speed(rates)
        widening = (((data.states - center[: self.d]) / scale[: self.d]).abs().amax(0) / max_state).clamp(min=1)
        widening[self.angles] = 1
        scale[: self.d] *= widening
        rates = rates / widening
        if speed == 0:
            raise ValueError("states never change, so there are no dynamics to learn")
        units = {"center": center, "scale": scale, "time": 1 / speed, "gain": torch.where(rates > 0, rates / speed, 1)}
        for name, value in units.items():
            rounded = value.to(self.gain.dtype)
            if not rounded.isfinite().all() or (name != "center" and not rounded.all()):
                raise ValueError(f"the data's {name}, {value.tolist()}, is beyond the range of {rounded.dtype}")
        self.load_state_dict(units | {"is_fitted": torch.tensor(True)})

    @torch.no_grad()
    def check_units(self, data: Trajectories, calibration: Calibration) -> None:
        """Raises if `data` is in other units than the data that they were fitted to."""
        center, scale, is_constant = self._measure_inputs(data)
        ratios = torch.where(is_constant, 1, scale / self.scale)
        distances = (center - self.center).abs() / self.scale
        ratios = torch.where(distances > MAX_SPREAD, distances, ratios)
        ratios[list(self.ignored)] = 1
        remedy = "convert the data, or train a new model; rescale=False trains on it as it is"
        for column in ((ratios < MIN_SPREAD) | (ratios > MAX_SPREAD)).nonzero()[:1, 0].tolist():
            name = f"state {column}" if column < self.d else f"control {column - self.d}"
            raise ValueError(
                f"{name} has {ratios[column]:.3g} times the range that it had in the model's first training, "
                f"so it is probably in another unit or frame; {remedy}"
            )
        self.check_time_unit(data, calibration, remedy)

    def check_time_unit(self, data: Trajectories, calibration: Calibration, remedy: str) -> None:
        """A system may also move far more slowly than in training, so steps like training's rule another unit out."""
        step_ratio = float(data.dt[data.dt > 0].median() / self.time) / calibration.sample_interval
        if 1 / MAX_STEP_RATIO < step_ratio < MAX_STEP_RATIO:
            return
        rates, is_resolved = self._measure_rates(data, self.scale)
        ratio = float(self._get_speed(rates) * self.time) * calibration.time_scale
        if is_resolved and not 1 / MAX_TIME_RATIO < ratio < MAX_TIME_RATIO:
            raise ValueError(
                f"the states change {ratio:.3g} times as fast as in the model's training, so the times are probably "
                f"in another unit, such as ms instead of s; {remedy}"
            )

    @torch.no_grad()
    def measure_time_scale(self, data: Trajectories) -> float:
        """The time, in the data's unit, in which the states move by about `STD_MULTIPLE` standard deviations."""
        return float(1 / self._get_speed(self._measure_rates(data, self._measure_inputs(data)[1]).rates))

    def _measure_inputs(self, data: Trajectories) -> tuple[Tensor, Tensor, Tensor]:
        """The center and the scale of each state and control, and whether it is constant."""
        inputs = data.states if data.controls is None else torch.cat([data.states, data.controls], dim=-1)
        inputs = inputs[data.dt > 0]
        center = inputs.mean(0)
        center[self._unshifted] = 0
        scale = STD_MULTIPLE * (inputs - center).square().mean(0).sqrt()
        is_constant = inputs.amax(0) <= inputs.amin(0)
        scale = torch.where(is_constant, torch.where(inputs[0] == 0, 1, inputs[0].abs()), scale)
        scale[self._unscaled] = 1
        return center, scale, is_constant

    def _measure_rates(self, data: Trajectories, scale: Tensor) -> Rates:
        states = self.unwrap_angles(data.states) / scale[: self.d]
        return measure_rates(data._replace(states=states), self._get_seen_dims())

    def _get_speed(self, rates: Tensor) -> Tensor:
        return rates[self._get_seen_dims()].square().mean().sqrt()

    def _get_seen_dims(self) -> list[int]:
        return [dim for dim in range(self.d) if dim not in self.ignored] or list(range(self.d))

    def unwrap_angles(self, states: Tensor) -> Tensor:
        """`[..., T, d]`, with each angle changing by at most pi from one point to the next."""
        if not self.angles:
            return states
        angles = states[..., self.angles].detach()
        turns = torch.zeros_like(states)
        turns[..., self.angles] = (angles.diff(dim=-2, prepend=0 * angles[..., :1, :]) / tau).round().cumsum(-2)
        return states - tau * turns

    def wrap_angles(self, states: Tensor) -> Tensor:
        """States or their differences `[..., d]`, with each angle in [-pi, pi)."""
        if not self.angles:
            return states
        turns = torch.zeros_like(states)
        for angle in self.angles:  # a list as an index is copied from the host, which a CUDA graph cannot do
            turns[..., angle].copy_(((states[..., angle].detach() + pi) / tau).floor())
        return states - tau * turns

    def scale_states(self, states: Tensor) -> Tensor:
        """With wrapped angles, which keeps their precision."""
        return self.wrap_angles((states - self.center[: self.d]) / self.scale[: self.d]).to(self.gain.dtype)

    def scale_controls(self, controls: Tensor) -> Tensor:
        return ((controls - self.center[self.d :]) / self.scale[self.d :]).to(self.gain.dtype)
