"""The quantity that training and adapting minimise: the error of predictions over windows of a scaled recording.

A window's prediction depends only on rows up to its start. So process noise, which comes later, cannot bias a fit.
Measurement noise in the start would, and a filter over the preceding rows removes most of it.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..data.trajectories import Segments, Trajectories
from .calibration import Noise

if TYPE_CHECKING:
    from .dynamics import Dynamics

FILTER_STEPS = 8
# Measurement noise below this fraction of one step's process noise is not worth filtering.
MIN_NOISE_RATIO = 0.1
MAX_ERROR = 1e6  # stands for the error of a prediction that diverged
# A squared error counts for half at this multiple of the variance, as in a Student t likelihood.
OUTLIER_THRESHOLD = 16
MAX_NOISE_ROWS, NOISE_BLOCK_ROWS = 2048, 16
MIN_DECAY, MAX_DECAY = 0.3, 1.5  # of an error in a window's start, as the noise estimate sees it
VARIANCE_ITERATIONS = 3
MIN_VARIANCE = 1e-30


class WindowEnds(NamedTuple):
    """The last prediction of each of N short windows, in the recording's order. Errors are in units of the gain."""

    errors: Tensor  # [N, d]
    jacobians: Tensor  # [N, d, d], of the errors by those of the window's start
    durations: Tensor  # [N]
    first_rows: Tensor  # [N]
    last_rows: Tensor  # [N]


def compute_errors(model: "Dynamics", predictions: Tensor, windows: Segments) -> Tensor:
    """`[..., T - 1, d]`, in units of the gain, and 0 in the padding."""
    errors = model.scaling.wrap_angles((predictions - windows.states)[..., 1:, :]) / model.scaling.gain
    return torch.where(windows.dt[..., None] > 0, errors, 0)


def limit_errors(errors: Tensor) -> Tensor:
    return errors.nan_to_num(MAX_ERROR).clamp(-MAX_ERROR, MAX_ERROR)


def get_filter_noise(noise: Noise, dt: Tensor | float) -> Noise:
    """`noise`, without measurement noise that is negligible at the step `dt`."""
    is_negligible = noise.measurement <= MIN_NOISE_RATIO * noise.process * dt
    return noise._replace(measurement=torch.where(is_negligible, 0, noise.measurement))


def update_filter(errors: Tensor, variance: Tensor, noise: Noise, dt: Tensor) -> tuple[Tensor, Tensor]:
    """One step of a Kalman filter for each state on its own.

    Takes a prediction's difference from the measurement, and returns the estimate's, and its variance.
    """
    predicted_variance = variance + noise.process * dt
    kept_fraction = noise.measurement / (predicted_variance + noise.measurement + MIN_VARIANCE)
    return kept_fraction * errors.nan_to_num(0, 0, 0), kept_fraction * predicted_variance


def filter_states(
    model: "Dynamics", data: Trajectories, rows: Tensor, first_rows: Tensor, coefficients: Tensor, noise: Noise
) -> Tensor:
    """Estimates the states at `rows` from those and the preceding rows, back to `first_rows` at most."""
    if not noise.measurement.any():
        return data.states[rows]
    offsets = torch.arange(-FILTER_STEPS, 1, device=rows.device)
    states, dt, controls = data.gather_rows(torch.maximum(rows[:, None] + offsets, first_rows[:, None]))
    x, variance = states[:, 0], noise.measurement
    for index in range(FILTER_STEPS):
        step = slice(index, index + 1)
        prediction = model.integrate(x, dt[:, step], coefficients, None if controls is None else controls[:, step])
        errors = model.scaling.wrap_angles(prediction[:, 1] - states[:, index + 1])
        errors, updated_variance = update_filter(errors, variance, noise, dt[:, step])
        x, variance = states[:, index + 1] + errors, torch.where(dt[:, step] > 0, updated_variance, variance)
    return x


def average_by_group(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """The mean of the rows of `values` in each group, or 0 for an empty one."""
    if group_count == 1:
        return values.sum(0, keepdim=True) / max(len(values), 1)
    sums = values.new_zeros(group_count, values.shape[1]).index_add(0, groups, values)
    return sums / groups.bincount(minlength=group_count).clamp(min=1)[:, None]


def estimate_variance(errors: Tensor, groups: Tensor, group_count: int, min_variance: Tensor) -> Tensor:
    """For each group and dimension of `errors` `[N, d]`. Outliers count as `OUTLIER_THRESHOLD` variances."""
    squares = errors.square()
    variance = 3 * average_by_group((squares + min_variance[groups]).log(), groups, group_count).exp()
    for _ in range(VARIANCE_ITERATIONS):
        variance = average_by_group(squares.minimum(OUTLIER_THRESHOLD * variance[groups]), groups, group_count)
        variance = variance.maximum(min_variance)
    return variance


def estimate_noise(model: "Dynamics", data: Trajectories, coefficients: Tensor) -> Noise:
    """For all systems together, `[1, d]`, from a sample of single steps."""
    indices = torch.arange(len(data.dt), device=data.dt.device)
    is_sampled = indices // NOISE_BLOCK_ROWS % (len(indices) // MAX_NOISE_ROWS + 1) == 0
    rows = (is_sampled & (data.dt > 0)).nonzero()[:, 0]
    if len(rows) == 0:
        rows = (data.dt > 0).nonzero()[:MAX_NOISE_ROWS, 0]
    steps, gain = data.gather_windows(rows, rows + 1), model.scaling.gain
    predictions, tangents = model.integrate_tangents(
        steps.states[:, 0], steps.dt, coefficients[data.get_system_indices()[rows]], steps.controls, gain.diag()
    )
    errors = limit_errors(compute_errors(model, predictions, steps)[:, 0])
    ends = WindowEnds(errors, (tangents[:, 1] / gain[:, None]).nan_to_num(0, 0, 0), steps.dt[:, 0], rows, rows + 1)
    return separate_noises(ends, torch.zeros_like(rows), 1, torch.finfo(errors.dtype).eps ** 2)


def separate_noises(ends: WindowEnds, groups: Tensor, group_count: int, min_variance: float) -> Noise:
    """For each group of windows, `[group_count, d]`.

    With state Jacobian A, measurement noise R and process noise Q, the error after a time dt has the variance
    Q dt + R + A R A', and the covariance -A R with that of the window before.
    """
    errors, jacobians, durations, first_rows, last_rows = ends
    variance = estimate_variance(errors, groups, group_count, errors.new_full((group_count, 1), min_variance))
    bound = (OUTLIER_THRESHOLD * variance).sqrt()[groups]
    errors = errors.clamp(-bound, bound)

    def average(values: Tensor) -> Tensor:
        return average_by_group(values, groups, group_count)

    is_pair = last_rows[:-1] == first_rows[1:]
    covariance = average_by_group((errors[:-1] * errors[1:])[is_pair], groups[1:][is_pair], group_count)
    variance, decay = average(errors.square()), average(jacobians.diagonal(dim1=-2, dim2=-1))
    decay = decay.clamp(MIN_DECAY, MAX_DECAY)
    measurement = (-covariance / decay).clamp(min=0).minimum(variance / (1 + decay.square()))
    squared_jacobians = average(jacobians.square().flatten(1)).unflatten(1, jacobians.shape[1:])
    process = variance - measurement - (squared_jacobians * measurement[:, None]).sum(-1)
    # The noise enters throughout a window, and so on average decays for half of it.
    duration = average(durations[:, None]) * (1 + decay.square()) / 2
    return Noise(process.clamp(min=0) / duration.clamp(min=MIN_VARIANCE), measurement)
