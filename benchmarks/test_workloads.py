"""Every implementation of every workload under pytest-benchmark: `pytest benchmarks`."""

from typing import Any

import pytest

from .cases import CASES, WORKLOADS
from .implementations import get_builders

PARAMETERS = [(case.name, implementation) for case in WORKLOADS for implementation in get_builders(case)]


@pytest.mark.parametrize(("case_name", "implementation"), PARAMETERS)
def test_workload(benchmark: Any, case_name: str, implementation: str) -> None:
    benchmark.group = case_name
    build_workload = get_builders(CASES[case_name])[implementation]
    run = build_workload()
    run()  # excludes compilation from the timing
    assert benchmark(run)
