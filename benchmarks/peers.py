"""Checks that all implementations of a case give the same result, then times them."""

from typing import Any

import numpy as np
import torch

from .cases import Case
from .footprint import measure_footprint
from .implementations import FE_FAST, get_builders
from .timing import time_interleaved

# Bound on the relative error in the 2-norm. It is set by an ill-conditioned fit that the peers solve in float32.
TOLERANCE = 2e-2


def _flatten_to_numpy(value: Any) -> np.ndarray:
    return np.ravel(value.detach().cpu() if torch.is_tensor(value) else value)


def compute_relative_error(expected: tuple[Any, ...], actual: tuple[Any, ...], first_layer_only: bool) -> float:
    """Returns the largest relative error over the outputs in `expected`.

    `actual` may have extra outputs, which stop a compiler from eliminating work as dead code. With
    `first_layer_only`, a gradient in `actual` covers only the first layer.
    """
    errors = []
    for expected_output, actual_output in zip(expected, actual[: len(expected)], strict=True):
        expected_values = _flatten_to_numpy(expected_output)
        actual_values = _flatten_to_numpy(actual_output)
        if first_layer_only:
            expected_values = expected_values[: len(actual_values)]
        errors.append(np.linalg.norm(expected_values - actual_values) / np.linalg.norm(expected_values))
    return float(np.max(errors))


def benchmark_case(case: Case, with_footprints: bool) -> list[dict[str, Any]]:
    """Returns a row for each implementation. Times are in seconds."""
    torch.compiler.reset()
    workloads = {name: build() for name, build in get_builders(case).items()}
    outputs = {name: run() for name, run in workloads.items()}
    errors = {
        name: compute_relative_error(outputs[FE_FAST], output, first_layer_only=case.task == "shoot")
        for name, output in outputs.items()
    }
    if not all(error <= TOLERANCE for error in errors.values()):
        raise SystemExit(f"case {case.name}: expected relative errors of at most {TOLERANCE}, got {errors}")

    rows = []
    for name, timing in time_interleaved(workloads).items():
        row = {"case": case.name, "implementation": name, "relative_error": errors[name], **timing._asdict()}
        if with_footprints:
            row |= measure_footprint(case, name)
        rows.append(row)
    return rows
