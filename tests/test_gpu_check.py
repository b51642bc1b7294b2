"""The check that admits a GPU kernel, with planted faults. Without a card it checks the interpreter's kernels."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import fe_fast
from fe_fast.backends import check_process, selection, verdicts
from fe_fast.backends.check_process import CheckProcess, Request
from fe_fast.backends.tuner import Tuner
from fe_fast.core.expression_builder import ExpressionBuilder
from fe_fast.kernels.candidates import list_candidates
from fe_fast.ops.sensitivities import sensitivities

from .backends import TRITON, record_signatures
from .compare import Shape, check_evaluate

pytestmark = pytest.mark.skipif(not TRITON, reason="needs Triton")

SHAPE = Shape(k=1, hidden=(5,))
FIRST, SECOND, FALLBACK = "resident-m64-w4", "resident-m32-w2", "streamed-m32-w2"


@pytest.fixture(autouse=True)
def count_starts(tmp_path, monkeypatch):
    """Gives each test an empty cache. The value counts the check processes that have started."""
    monkeypatch.setenv("FE_FAST_CACHE_DIR", str(tmp_path / "cache"))
    log = tmp_path / "log"
    monkeypatch.setenv("PLANTED_LOG", str(log))
    log.touch()
    return lambda: len(log.read_text().splitlines())


@contextmanager
def start_session(faults, module="tests.planted_kernels"):
    """`auto` as in a new process, with the Triton backend serving this machine's tensors."""
    process = CheckProcess(module)
    with (
        mock.patch.dict("os.environ", PLANTED_FAULTS=json.dumps({"torch": "slow"} | faults)),
        mock.patch.object(selection, "_get_compiled_backend", lambda *_: selection.TRITON),
        selection.TRITON.override_selector(Tuner(process).select_candidate),
    ):
        try:
            yield
        finally:
            process.stop()


def run_checked_call(batch=3):
    """Compares one call with float64, and returns its route and its warnings."""
    with fe_fast.trace_dispatch() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_evaluate(SHAPE, (batch,), TRITON[0], torch.float32)
    return calls[0], [str(warning.message) for warning in caught if "fe_fast runs" in str(warning.message)]


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("wrong gradient", "wrong"),
        ("crash", "crashed"),
        *(pytest.param(fault, "wrong", marks=pytest.mark.slow) for fault in ("wrong value", "unwritten value")),
    ],
)
def test_faulty_kernel_is_replaced_and_reported_once(fault, status):
    with start_session({FIRST: fault}):
        route, messages = run_checked_call()
        assert (route.backend, route.kernel) == ("triton", SECOND)
        assert len(messages) == 1
        assert f"{FIRST} {status}" in messages[0]
        assert run_checked_call() == (route, [])


@pytest.mark.slow
def test_hanging_kernel_times_out(monkeypatch):
    monkeypatch.setattr(check_process, "CHECK_TIMEOUT", 10.0 if TRITON[0].is_interpreted else 60.0)
    with start_session({FIRST: "hang"}):
        route, messages = run_checked_call()
    assert route.kernel == SECOND
    assert f"{FIRST} timed out" in messages[0]


@pytest.mark.slow
def test_next_tier_serves_if_first_tier_fails():
    with start_session({"*": "wrong gradient", FALLBACK: None}):
        assert run_checked_call()[0].kernel == FALLBACK


@pytest.mark.slow
def test_torch_serves_if_every_kernel_fails():
    with start_session({"*": "wrong value"}):
        route, messages = run_checked_call()
        assert route.backend == "torch"
        assert "no kernel passed" in route.fallback_reason
        assert len(messages) == 1
        assert run_checked_call(batch=40)[1] == []
        with fe_fast.use_backend("triton"), pytest.raises(RuntimeError, match="no kernel passed"):
            run_checked_call()


@pytest.mark.slow
def test_fastest_candidate_serves_and_torch_is_one():
    with start_session({FIRST: "slow"}):
        assert run_checked_call() == (("evaluate", "triton", SECOND, None), [])
    with start_session({"*": "slow", "torch": None}):
        route, messages = run_checked_call(batch=1)
        assert (route.backend, messages) == ("torch", [])
        assert "torch was faster" in route.fallback_reason
        with fe_fast.use_backend("triton"):
            assert run_checked_call(batch=1)[0].backend == "triton"


@pytest.mark.slow
def test_verdicts_persist_and_a_fault_counts_at_every_size(count_starts):
    with start_session({FIRST: "wrong value"}):
        run_checked_call()
    starts = count_starts()
    with start_session({}):
        route, messages = run_checked_call()
        assert (route.kernel, len(messages), count_starts()) == (SECOND, 1, starts)
        assert run_checked_call(batch=40)[0].kernel == SECOND


@pytest.mark.slow
def test_verdicts_of_another_version_or_damaged_file_are_ignored(count_starts, monkeypatch):
    with start_session({}):
        run_checked_call()
    (path,) = verdicts.get_cache_directory().glob("*.json")
    path.write_text(path.read_text()[:100])
    with start_session({}):
        assert run_checked_call()[0].backend == "triton"
    assert count_starts() == 2
    monkeypatch.setattr(verdicts, "get_fingerprint", lambda device: "another driver")
    with start_session({}):
        run_checked_call()
    assert count_starts() == 3


@pytest.mark.slow
def test_out_of_memory_in_check_is_not_stored():
    with start_session({FIRST: "out of memory"}):
        assert run_checked_call()[0].kernel == SECOND
    (path,) = verdicts.get_cache_directory().glob("*.json")
    assert FIRST not in path.read_text()


def test_torch_serves_if_check_process_cannot_start():
    with start_session({}, module="tests.no_such_module"):
        route, messages = run_checked_call()
    assert route.backend == "torch"
    assert "No module named tests.no_such_module" in messages[0]
    assert all(json.loads(path.read_text())["verdicts"] == {} for path in verdicts.get_cache_directory().glob("*.json"))


@pytest.mark.slow
def test_unwritable_cache_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FE_FAST_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with start_session({}):
        assert run_checked_call()[0].backend == "triton"


def test_concurrent_ranks_share_one_check(count_starts, monkeypatch):
    """Each tuner has its own lock on the file, as each process of `torchrun` has."""
    monkeypatch.setenv("PLANTED_FAULTS", json.dumps({"torch": "slow"}))
    (signature,) = record_signatures(lambda: SHAPE.net()(torch.ones(3, 2)))
    processes = [CheckProcess("tests.planted_kernels") for _ in range(3)]
    device = torch.empty(0, device=TRITON[0].device).device
    with ThreadPoolExecutor(3) as pool:
        selected = list(pool.map(lambda process: Tuner(process).select_candidate(signature, device, True), processes))
    for process in processes:
        process.stop()
    assert len(set(selected)) == count_starts() == 1


def roll_out(activation, **options):
    shape = Shape(m=1, k=2, hidden=(5,), activation=activation, time_input="step")
    x0, coefficients, controls = (torch.ones(2, *size, requires_grad=True) for size in [(2,), (2, 2), (1, 1)])
    fe_fast.rollout(shape.net(), x0, [0, 1], coefficients, controls, time_input="step", **options)


def compute_tangents(activation, **options):
    shape = Shape(m=1, k=2, hidden=(5,), activation=activation, time_input="step")
    x0, coefficients, controls = torch.ones(2), torch.ones(1, 2), torch.ones(1, 1)
    seeds = {"x0_tangents": x0, "coefficient_tangents": coefficients, "control_tangents": controls}
    seeds = {name: seed[..., None].expand(*seed.shape, 5) for name, seed in seeds.items()}
    sensitivities(shape.net(), x0, [0, 1], coefficients, controls, time_input="step", **seeds, **options)


def build_partial_physics():
    """Of [time, x, y, u]. It is undefined for most inputs, and has a pole and jumps."""
    builder = ExpressionBuilder(4)
    (t, x, y, u), apply = builder.inputs, builder.apply
    acosh = apply("log", y + apply("sqrt", y * y - 1))
    return builder.build([apply("sqrt", x - 40) + (3 * u) ** 1.5 + apply("floor", 5 * x), acosh + 0.1 / (t - x)])


def check_first_candidate(function, monkeypatch):
    from fe_fast.selfcheck import probes, server

    monkeypatch.setattr(server, "CHECK_REPEATS", 1)
    monkeypatch.setattr(probes, "MAX_TIMED_STEPS", 1)
    (signature,), device = record_signatures(function), torch.empty(0, device=TRITON[0].device).device
    return server.handle_request(Request("check", 0, device, signature, (list_candidates(signature, 9)[0][0],)))


PROBED_CALLS = {
    "step": lambda: roll_out("relu", mix="step", method="midpoint"),
    "adaptive": lambda: roll_out("tanh", method="tsit5"),
    "increments": lambda: fe_fast.increments(Shape(activation="relu", k=1).net(), torch.ones(50, 2), 0.1),
    "least squares": lambda: fe_fast.least_squares(
        torch.ones(3, 9, 2, 4), torch.ones(3, 9, 2), weights=torch.ones(3, 9)
    ),
    "tangents": lambda: compute_tangents("relu", mix="step", method="midpoint"),
    "adaptive tangents": lambda: compute_tangents("tanh", method="tsit5"),
    "physics": lambda: roll_out("tanh", method="midpoint", physics=build_partial_physics()),
    "physics tangents": lambda: compute_tangents("relu", method="euler", physics=build_partial_physics()),
    "adaptive physics": lambda: roll_out("tanh", method="tsit5", physics=build_partial_physics()),
}


@pytest.mark.parametrize("name", PROBED_CALLS)
@pytest.mark.slow
def test_correct_kernel_passes_each_kind_of_probe(name, monkeypatch):
    verdict = check_first_candidate(PROBED_CALLS[name], monkeypatch)
    assert verdict.status == verdicts.PASSED, verdict.detail
    assert verdict.seconds > 0


@pytest.mark.slow
def test_wrong_tangent_fails_its_check(monkeypatch):
    from fe_fast.kernels.integrate import Integrator

    def run_faulty_tangents(*arguments, run_tangents=Integrator.run_tangents):
        result, tangents = run_tangents(*arguments)
        tangents[-1, -1, :, -1] *= 1.01
        return result, tangents

    monkeypatch.setattr(Integrator, "run_tangents", run_faulty_tangents)
    verdict = check_first_candidate(lambda: compute_tangents("tanh", method="euler"), monkeypatch)
    assert verdict.status == "wrong"
    assert verdict.detail.startswith("tangents")


@pytest.mark.parametrize(
    ("graph", "name", "output"),
    [("value", "physics", "result"), ("vjp", "physics", "grad_"), ("jvp", "physics tangents", "tangents")],
)
@pytest.mark.slow
def test_wrong_physics_fails_its_check(graph, name, output, monkeypatch):
    """The fault drops the last output of one graph."""
    from fe_fast.kernels import config

    def build_faulty_graphs(*arguments, build_graphs=config.build_physics_graphs):
        graphs = build_graphs(*arguments)
        correct = getattr(graphs, graph)
        return graphs._replace(**{graph: correct._replace(outputs=correct.outputs[:-1])})

    monkeypatch.setattr(config, "build_physics_graphs", build_faulty_graphs)
    verdict = check_first_candidate(PROBED_CALLS[name], monkeypatch)
    assert verdict.status == "wrong"
    assert verdict.detail.startswith(output)


@pytest.mark.slow
def test_probe_is_finite_for_physics_with_many_bounds():
    """Each of the 12 square roots is defined for less than half of all parameters and inputs."""
    from fe_fast.selfcheck.probes import build_accuracy_probes

    builder = ExpressionBuilder(12)
    roots = [builder.apply("sqrt", 0.5 + i - (x * (2.1 + i) + 50 + i) ** 2) for i, x in enumerate(builder.inputs)]
    (signature,) = record_signatures(
        lambda: fe_fast.rollout(Shape(d=12, k=1).net(), torch.ones(99, 12), [0, 1], physics=builder.build(roots))
    )
    (probe,) = build_accuracy_probes(signature, torch.device("cpu"))
    assert all(tensor.isfinite().all() for tensor in probe.expected.values())
    assert len(probe.expected["result"].unique(dim=0)) >= 16


@pytest.mark.slow
def test_physics_that_is_undefined_everywhere_is_not_admitted(monkeypatch):
    builder = ExpressionBuilder(4)
    physics = builder.build([builder.apply("sqrt", -1 - abs(builder.inputs[1])), 0.0])
    verdict = check_first_candidate(lambda: roll_out("tanh", method="euler", physics=physics), monkeypatch)
    assert verdict.status == verdicts.UNAVAILABLE
    assert "no inputs at which the physics is finite" in verdict.detail
