"""The result of `evaluate`, as numbers, text and JSON."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..models.storage import FilePath
from .scores import METHOD_LABELS, SystemScore
from .text import escape_text, format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINES = {"no_change": "predicting no change", "arx": "linear ARX"}
MIN_COVERAGE = 0.85  # of the 95% intervals
MAX_LISTED_NAMES = 10


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Printing it gives tables and a verdict. Figures for all systems weight each system equally."""

    state_names: tuple[str, ...]
    control_names: tuple[str, ...]
    state_scales: np.ndarray  # [d], the model's; errors are divided by these to combine the states
    systems: tuple[SystemScore, ...]

    @property
    def times(self) -> np.ndarray:
        """`[horizon]`: the mean time ahead of each step."""
        return np.mean([system.times for system in self.systems], axis=0)

    @property
    def errors(self) -> dict[str, np.ndarray]:
        """RMS errors `[horizon, d]` in the data's units, for each method of `METHOD_LABELS` that applies."""
        return {
            method: _compute_rms([system.errors[method] for system in self.systems], axis=0)
            for method in self.systems[0].errors
        }

    @property
    def coverage(self) -> np.ndarray:
        """`[horizon, d]`: the fraction of measurements inside the model's 95% intervals."""
        return np.mean([system.coverage for system in self.systems], axis=0)

    @property
    def beats_baselines(self) -> bool:
        """Whether the model's combined error at the horizon is below no change and linear ARX, on every system."""
        return not any(self.find_unbeaten_systems(baseline) for baseline in BASELINES)

    @property
    def flagged_systems(self) -> list[str]:
        """The systems whose residual is well above that of training, or whose columns seem swapped."""
        return [system.name for system in self.systems if system.residual.is_flagged]

    def combine_errors(self, errors: dict[str, np.ndarray]) -> dict[str, float]:
        """For each method, the RMS over the states of the scaled error at the horizon."""
        return {method: float(_compute_rms(values[-1] / self.state_scales)) for method, values in errors.items()}

    def find_unbeaten_systems(self, method: str) -> list[str]:
        """The systems on which the model's combined error is not below that of `method`."""
        combined = [(system.name, self.combine_errors(system.errors)) for system in self.systems]
        return [name for name, errors in combined if not errors["model"] < errors[method]]

    def list_findings(self) -> list[str]:
        """The verdict, as sentences."""
        findings = [self._compare_with(method, label) for method, label in BASELINES.items()]
        if "unadapted" in self.errors:
            findings.append(self._compare_with("unadapted", "the unadapted model"))
        findings.append(self._describe_forecaster())
        for system in self.systems:
            if system.diverged_count:
                counts = f"{system.diverged_count} of {system.window_count}"
                findings.append(f"The model diverges in {counts} windows of system {system.name}.")
            if system.residual.is_flagged:
                description = system.residual.describe_cause(self.state_names + self.control_names)
                findings.append(f"System {system.name} {description}.")
        coverage = self.coverage.mean(1)
        if coverage.min() < MIN_COVERAGE:
            findings.append(
                f"The 95% intervals are too narrow: at step {coverage.argmin() + 1} they cover {coverage.min():.0%} "
                "of the measurements."
            )
        return findings

    def _describe_forecaster(self) -> str:
        combined = self.combine_errors(self.errors)
        to_model, to_arx = (_divide_errors(combined["forecaster"], combined[method]) for method in ("model", "arx"))
        return (
            f"With a forecaster, which also sees earlier states, the error is {to_model:.3g} times the model's "
            f"and {to_arx:.3g} times that of linear ARX."
        )

    def _compare_with(self, method: str, label: str) -> str:
        errors, label = self.errors, f"{label} at step {len(self.times)}"
        combined = self.combine_errors(errors)
        ratio = _divide_errors(combined["model"], combined[method])
        if not combined["model"] < combined[method]:
            detail = f": its error is {ratio:.3g} times as large" if np.isfinite(ratio) else ""
            return f"The model does NOT beat {label}{detail}."
        sentence = f"The model beats {label}: its error is {ratio:.3g} times as large."
        state_indices = np.flatnonzero(errors["model"][-1] > errors[method][-1])
        model_errors, method_errors = (_compute_rms(errors[name] / self.state_scales, 1) for name in ("model", method))
        exceptions = {
            "at step": [str(index + 1) for index in np.flatnonzero(model_errors >= method_errors)],
            "on system": self.find_unbeaten_systems(method),
            "in state": [self.state_names[index] for index in state_indices],
        }
        clauses = [_list_names(prefix, names) for prefix, names in exceptions.items() if names]
        return f"{sentence} It does NOT beat it {', nor '.join(clauses)}." if clauses else sentence

    def __repr__(self) -> str:
        sections = [
            "RMS error of predictions, in the data's units",
            self._format_state_table(),
            "",
            f"Each system at step {len(self.times)}, as the RMS over the states of error / scale",
            self._format_system_table(),
            "",
            *map(escape_text, self.list_findings()),
        ]
        return "\n".join(sections)

    def _format_state_table(self) -> str:
        errors, coverage, times = self.errors, self.coverage, self.times
        rows = [["State", "Step", "Time", *(METHOD_LABELS[method] for method in errors), "In 95%"]]
        for index, name in enumerate(self.state_names):
            for step in sorted({0, (len(times) - 1) // 2, len(times) - 1}):
                cells = [f"{values[step, index]:.3g}" for values in errors.values()]
                labels = ["" if step else name, str(step + 1), f"{times[step]:.3g}"]
                rows.append([*labels, *cells, f"{coverage[step, index]:.0%}"])
        return format_table(rows)

    def _format_system_table(self) -> str:
        methods = [METHOD_LABELS[method] for method in self.errors]
        rows = [["System", "Adapted on", "Windows", *methods, "In 95%", "Residual"]]
        for system in self.systems:
            labels = [system.name, f"{system.adapted_duration:.3g}", str(system.window_count)]
            cells = [f"{error:.3g}" for error in self.combine_errors(system.errors).values()]
            rows.append([*labels, *cells, f"{system.coverage[-1].mean():.0%}", f"{system.residual.ratio:.2f}"])
        return format_table(rows)

    def to_dict(self) -> dict[str, Any]:
        """Data for `json.dumps`. An error that is not finite is None."""
        column_names = self.state_names + self.control_names
        systems = [
            {
                "name": system.name,
                "adapted_duration": system.adapted_duration,
                "window_count": system.window_count,
                "diverged_count": system.diverged_count,
                "residual": _to_json(system.residual.ratio),
                "residual_state": self.state_names[system.residual.state_index],
                "swapped_columns": [column_names[index] for index in system.residual.swapped_columns or ()],
                "is_flagged": system.residual.is_flagged,
                **self._describe_scores(system),
            }
            for system in self.systems
        ]
        return {
            "beats_baselines": self.beats_baselines,
            "flagged_systems": self.flagged_systems,
            "findings": self.list_findings(),
            "state_names": list(self.state_names),
            "state_scales": _to_json(self.state_scales),
            **self._describe_scores(self),
            "systems": systems,
        }

    def _describe_scores(self, scores: "Report | SystemScore") -> dict[str, Any]:
        errors = scores.errors
        return {
            "times": _to_json(scores.times),
            "errors": {method: _to_json(values) for method, values in errors.items()},
            "combined_errors": {method: _to_json(error) for method, error in self.combine_errors(errors).items()},
            "coverage": _to_json(scores.coverage),
        }

    def plot(self, path: FilePath | None = None) -> "Figure":
        """Draws errors and coverage against the time ahead, and predicted paths with their 95% intervals.

        With `path`, it saves the figure there. Otherwise the figure is pyplot's, for a notebook or `plt.show()`.
        """
        from .figure import draw_report  # matplotlib is slow to import

        return draw_report(self, path)


def _compute_rms(values: Any, axis: int | None = None) -> Any:
    with np.errstate(over="ignore"):
        return np.sqrt(np.square(values).mean(axis))


def _divide_errors(numerator: float, denominator: float) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.divide(numerator, denominator))


def _list_names(prefix: str, names: list[str]) -> str:
    remainder = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return f"{prefix}{'s' * (len(names) > 1)} {', '.join(names[:MAX_LISTED_NAMES])}{remainder}"


def _to_json(values: Any) -> Any:
    return np.ma.masked_invalid(np.asarray(values)).tolist()
