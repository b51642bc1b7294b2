"""Scores a model's predictions on recordings, beside baselines."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..core.arguments import validate_integer, validate_number
from ..data.gaps import cut_gaps
from ..data.trajectories import Trajectories, accumulate_times, nest_runs
from ..models.family import Family
from ..models.loading import Model, validate_trained_model
from .baselines import predict_no_change
from .predictors import (
    INTERVAL_HALF_WIDTH,
    Fit,
    gather_past_controls,
    has_noise_levels,
    predict_arx,
    predict_states,
    predict_with_forecaster,
)
from .report import Report
from .residuals import measure_residual
from .scores import ExamplePaths, SystemScore
from .split import Split, select_evenly, split_system

ADAPT_FRACTION = 1 / 3
# A system is scored on at most this many windows. With a long horizon they are fewer, to bound the number of points.
MAX_WINDOW_COUNT, MIN_WINDOW_COUNT, MAX_POINT_COUNT = 1024, 16, 2**16
EXAMPLE_COUNT = 8


@torch.no_grad()
def evaluate(
    model: Model,
    states: Any,
    times: Any,
    controls: Any = None,
    horizon: int = 10,
    *,
    adapt_fraction: float | None = None,
    adapt_duration: float | None = None,
    state_names: Sequence[str] | None = None,
    control_names: Sequence[str] | None = None,
    system_names: Sequence[str] | None = None,
    progress: bool = False,
) -> Report:
    """Adapts on the start of each system, and scores predictions of `horizon` steps on the rest.

    The baselines are no change, linear ARX fitted to the same start, and the model with its mean coefficients. The
    model is also scored with a forecaster that is fitted to that start.

    Args:
        states, times, controls: As for `adapt`. The runs of a system count as consecutive.
        adapt_fraction: The fraction of each system's steps to adapt on. By default a third.
        adapt_duration: The recorded time to adapt on, instead of a fraction.
        state_names, control_names, system_names: Labels for the report.
    """
    validate_trained_model(model)
    horizon = validate_integer("horizon", horizon)
    fraction, duration = _validate_adaptation(adapt_fraction, adapt_duration)
    state_names = _validate_names("state_names", state_names, "x", model.state_dim)
    control_names = _validate_names("control_names", control_names, "u", model.control_dim)
    data = cut_gaps(model.read_trajectories(states, times, controls), model.time_scale)
    systems = data.split_systems()
    system_names = _validate_names("system_names", system_names, "", len(systems))
    named_systems = list(zip(systems, system_names, strict=True))
    splits = [split_system(system, name, horizon, fraction, duration) for system, name in named_systems]

    with tqdm(total=len(systems), unit="system", desc="Evaluating", disable=not progress) as progress_bar:
        start_fits = fit_systems(model, [split.adaptation for split in splits])
        whole_fits = fit_systems(model, systems)
        scores = []
        for (system, name), split, start_fit, whole_fit in zip(
            named_systems, splits, start_fits, whole_fits, strict=True
        ):
            scores.append(_score_system(model, system, name, split, horizon, start_fit, whole_fit))
            progress_bar.update()
    return Report(state_names, control_names, _to_array(model.scaling.scale[: model.state_dim]), tuple(scores))


def fit_systems(model: Model, systems: list[Trajectories]) -> list[Fit]:
    if not isinstance(model, Family):
        return [Fit(model.get_mean_coefficients(), None)] * len(systems)
    return [Fit(*pair) for pair in zip(*model.adapt(*nest_runs(systems), return_covariance=True), strict=True)]


def _validate_adaptation(fraction: Any, duration: Any) -> tuple[float, float | None]:
    if fraction is not None and duration is not None:
        raise ValueError(f"pass either adapt_fraction or adapt_duration, got {fraction} and {duration}")
    fraction = ADAPT_FRACTION if fraction is None else validate_number("adapt_fraction", fraction)
    if not 0 < fraction < 1:
        raise ValueError(f"adapt_fraction must be between 0 and 1, got {fraction}")
    if duration is not None and not 0 < validate_number("adapt_duration", duration) < inf:
        raise ValueError(f"adapt_duration must be positive and finite, got {duration}")
    return fraction, None if duration is None else float(duration)


def _validate_names(parameter: str, names: Any, default_prefix: str, count: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"{default_prefix}{index}" for index in range(count))
    labels = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(labels) != count:
        raise ValueError(f"{parameter} must have {count} entries, got {len(labels)}: {list(labels)}")
    return labels


def _score_system(
    model: Model, system: Trajectories, name: str, split: Split, horizon: int, start_fit: Fit, whole_fit: Fit
) -> SystemScore:
    window_count = min(max(MAX_POINT_COUNT // horizon, MIN_WINDOW_COUNT), MAX_WINDOW_COUNT)
    scored_starts = select_evenly(split.starts, window_count)
    example_starts = _select_example_starts(split.starts, horizon)
    scored, examples = slice(len(scored_starts)), slice(len(scored_starts), None)
    starts = torch.cat([scored_starts, example_starts])
    windows = system.gather_windows(starts, starts + horizon)
    x0, times = windows.states[:, 0], accumulate_times(windows.dt)

    past_controls = gather_past_controls(model, system, starts)
    mean, std = predict_states(model, start_fit, x0, times, windows.controls, past_controls)
    forecast = predict_with_forecaster(model, start_fit, system, split.adaptation, starts, horizon)
    predictions = {"model": mean, "forecaster": forecast}
    if isinstance(model, Family):
        predictions["unadapted"] = model.rollout(
            x0, times, model.get_mean_coefficients(), windows.controls, past_controls=past_controls
        )
    predictions["arx"] = predict_arx(system, split.adaptation, starts, horizon, model.scaling.angles)
    predictions["no_change"] = predict_no_change(x0, horizon)

    errors = {
        method: model.scaling.wrap_angles(prediction - windows.states)[scored, 1:].nan_to_num(inf, inf, inf)
        for method, prediction in predictions.items()
    }
    is_covered = (errors["model"].abs() <= INTERVAL_HALF_WIDTH * std[scored, 1:]) & errors["model"].isfinite()
    measured = model.scaling.unwrap_angles(windows.states[examples].flatten(0, 1)).view_as(mean[examples])
    paths = (
        times[examples] + accumulate_times(system.dt)[example_starts, None],
        measured,
        mean[examples] + (measured[:, :1] - x0[examples, None]),
        INTERVAL_HALF_WIDTH * std[examples],
    )
    return SystemScore(
        name=name,
        adapted_duration=float(split.adaptation.dt.sum()),
        window_count=len(scored_starts),
        times=_to_array(times[scored, 1:].mean(0)),
        errors={method: _to_array(values.square().mean(0).sqrt()) for method, values in errors.items()},
        coverage=_to_array(is_covered.to(mean.dtype).mean(0)) * (1 if has_noise_levels(model) else nan),
        diverged_count=int(errors["model"].isinf().flatten(1).any(1).sum()),
        residual=measure_residual(model, system, whole_fit.coefficients),
        examples=ExamplePaths(*map(_to_array, paths)),
    )


def _select_example_starts(starts: Tensor, horizon: int) -> Tensor:
    """Consecutive windows from the middle of the scored data, whatever their errors."""
    candidates = starts[len(starts) // 2] + horizon * torch.arange(EXAMPLE_COUNT, device=starts.device)
    return candidates[torch.isin(candidates, starts).cumprod(0).bool()]


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy().copy()
