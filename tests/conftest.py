import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["MPLBACKEND"] = "Agg"

from fe_fast.core._compat import fill_empty_with_nan

from .backends import ALL, COMPILED, CPU, TRITON

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers inherit these. Threads that spin while they wait would take the cores from other workers."""
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_in_interpreter") and "interpreter" in item.name:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def seed_and_fill_empty_with_nan():
    """Deterministic mode fills `torch.empty` with NaN, so an output that a kernel leaves unwritten shows."""
    torch.manual_seed(0)
    with fill_empty_with_nan():
        yield


def _make_backend_fixture(backends):
    @pytest.fixture(params=backends, ids=str)
    def fixture(request):
        with request.param.active():
            yield request.param

    return fixture


backend = _make_backend_fixture(ALL)
compiled_backend = _make_backend_fixture(COMPILED)
cpu_backend = _make_backend_fixture(CPU)
triton_backend = _make_backend_fixture(TRITON)


@pytest.fixture
def set_thread_count():
    """Sets torch's thread count for one test."""
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
