"""How training runs its steps: in blocks, and from CUDA graphs, which are emulated where there is no GPU."""

import shutil
from copy import deepcopy

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fe_fast
from fe_fast.core._compat import TorchDispatchMode, tree_leaves
from fe_fast.training import graphs
from fe_fast.training.objective import Objective

from .compare import assert_near
from .families import FIXTURES, TIMES, build_small_model, simulate_oscillators, train

pytestmark = pytest.mark.filterwarnings("error:.*CUDA graph")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# On a GPU these read values, or copy from the host. `lift_fresh` is a tensor made from Python data.
SYNCHRONISING_OPS = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount", "_unique2", "lift_fresh"),
    *("_linalg_eigh", "_linalg_check_errors", "repeat_interleave", "index_put", "index_put_", "_index_put_impl_"),
}
UNEVEN_TIMES = TIMES + 0.035 * torch.sin(1.7 * torch.arange(len(TIMES)) ** 2)


class RejectHostCopies(TorchFunctionMode):
    """These never reach the dispatcher for a tensor on the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), function
        return function(*arguments, **options or {})


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded operators on the same memory, and runs none of the recorded Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.overloadpacket.__name__ not in SYNCHRONISING_OPS, operator
        assert not any(isinstance(leaf, torch.Tensor) and leaf.dtype is torch.bool for leaf in get_indices(arguments))
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, result in self.calls:
            for target, value in zip(tree_leaves(result), tree_leaves(operator(*arguments, **options)), strict=True):
                target.data.copy_(value)


def get_indices(arguments):
    """Of an indexing operator. A mask among them needs its number of entries on the host."""
    return arguments[1] if len(arguments) == 2 and isinstance(arguments[1], list) else ()


def emulate_graphs(monkeypatch):
    """Returns a list that gains an entry for each replay."""
    replays = []

    def capture_graph(function, device):
        with RejectHostCopies(), EmulatedGraph() as graph:
            outputs = function()
        return lambda: replays.append(graph.replay()), outputs

    monkeypatch.setattr(graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(graphs, "capture_graph", capture_graph)
    return replays


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr("fe_fast.training.objective.BATCH_STEPS", 0)
    monkeypatch.setattr("fe_fast.training.selection.calibrate_intervals", lambda *_: None)


def build_structured_model():
    return build_small_model(
        hidden=(5,), control_dim=1, control_history=1, angles=[0], learned=[1], physics=lambda x, u: x.flip(-1) * 0.5
    )


def train_case(name, device="cpu", dtype=torch.float64, **options):
    """Returns the losses and the weights."""
    torch.manual_seed(0)
    build_model, times, case_options = {
        "field": (build_small_model, TIMES, {}),
        "uneven steps": (lambda: build_small_model(mix="step"), UNEVEN_TIMES, {"continuity_term": 0.1}),
        "structure": (build_structured_model, UNEVEN_TIMES, {"controls": TIMES.sin()[:, None]}),
        "context": (lambda: fe_fast.ContextODE(hidden=(8,)), 4 * TIMES, {}),
        "neural ODE": (lambda: fe_fast.NeuralODE([2, 8, 2]), TIMES, {"loss": "integral"}),
    }[name]
    model, states = build_model().to(device, dtype), simulate_oscillators()
    noise = 0.02 * torch.randn(states.shape, generator=torch.Generator().manual_seed(0), dtype=states.dtype)
    losses = train(model, states + noise, times, **{"steps": 15, "learning_rate": 3e-3} | case_options | options)
    return torch.tensor(losses, dtype=torch.float64), model.net.weight.detach().cpu()


CASES = ["field", "uneven steps", "structure", "context", "neural ODE"]


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_read_no_value_and_match_eager_steps(name, monkeypatch):
    expected = train_case(name)
    replays = emulate_graphs(monkeypatch)
    for actual, reference in zip(train_case(name), expected, strict=True):
        assert_near(actual, reference, 1e-6)
    assert len(replays) == 2 * 15


@needs_cuda
@pytest.mark.parametrize("name", CASES)
def test_cuda_graphs_match_eager_steps(name, monkeypatch):
    """A failed capture would warn, and so fail."""
    actual_results = train_case(name, "cuda", torch.float32)
    monkeypatch.setattr(graphs.GraphRecorder, "wrap_function", lambda recorder, function: function)
    for actual, reference in zip(actual_results, train_case(name, "cuda", torch.float32), strict=True):
        assert_near(actual, reference, 1e-3)


@needs_cuda
def test_cuda_function_that_reads_a_value_runs_eagerly():
    x = torch.arange(3.0, device="cuda")
    function = graphs.GraphRecorder(x.device).wrap_function(lambda x: x * x.sum().item())
    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        assert function(x).tolist() == [0, 3, 6]
    assert function(2 * x).tolist() == [0, 12, 24]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(3, device="cuda").isfinite().all()


def raise_capture_error(function, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_wrong_graph(function, device):
    outputs = function()
    return lambda: [output.mul_(1.01) for output in tree_leaves(outputs)], outputs


@pytest.mark.parametrize("capture_graph", [raise_capture_error, capture_wrong_graph])
def test_failed_capture_falls_back_to_eager_steps(capture_graph, monkeypatch):
    expected = train_case("field", steps=3)
    emulate_graphs(monkeypatch)
    monkeypatch.setattr(graphs, "capture_graph", capture_graph)
    with pytest.warns(RuntimeWarning, match="runs eagerly") as warnings:
        assert all(map(torch.equal, train_case("field", steps=3), expected))
    assert len(warnings) == 1


@pytest.mark.parametrize("uses_graphs", [False, True])
def test_non_finite_step_in_a_block_is_handled_as_with_single_steps(uses_graphs, monkeypatch):
    """Step 13 fails, which also reverts step 12. A callback makes training read each loss at once."""
    draw_batches, compute_errors, seeds_of_blocks = Objective.draw_batches, Objective.compute_errors, []

    def draw_with_nan(objective, seeds, *arguments):
        seeds_of_blocks.append(seeds)
        batches = draw_batches(objective, seeds, *arguments)
        if seeds.start == seeds_of_blocks[0].start + 10:
            batches[3] = batches[3]._replace(x0=batches[3].x0 * torch.nan)
        return batches

    def check_weights(objective, *arguments):
        assert uses_graphs or objective.model.net.weight.isfinite().all()
        return compute_errors(objective, *arguments)

    if uses_graphs:
        emulate_graphs(monkeypatch)
    monkeypatch.setattr(Objective, "draw_batches", draw_with_nan)
    monkeypatch.setattr(Objective, "compute_errors", check_weights)
    losses, weight = train_case("field", steps=18)
    expected_losses, expected_weight = train_case("field", steps=18, callback=lambda count, loss: None)
    assert len(losses) == 16
    assert_near(losses, expected_losses, 1e-7)
    assert_near(weight, expected_weight, 1e-7)


def test_callback_sees_the_weights_of_each_replayed_step(monkeypatch):
    def list_weights(model):
        weights = []
        torch.manual_seed(0)
        train(model, steps=12, callback=lambda count, loss: weights.append(model.net.weight.detach().clone()))
        return torch.stack(weights)

    model = build_small_model().double()
    initial_weight, expected = model.net.weight.detach().clone(), list_weights(deepcopy(model))
    emulate_graphs(monkeypatch)
    assert_near(list_weights(model), expected, 1e-6)
    assert torch.equal(expected[0], initial_weight)


def test_checkpoint_without_filter_entries_resumes(tmp_path):
    """The first release of format version 2 wrote this file, and was interrupted after 13 losses."""
    path = shutil.copy(FIXTURES / "checkpoint_2.safetensors", tmp_path)
    states = torch.load(FIXTURES / "training_1.pt", weights_only=False)
    stored = fe_fast.models.storage.read_model_file(path).get_training_tensors()
    model, weights = fe_fast.FunctionEncoder(hidden=(3,), n_basis=2).double(), {}
    options = {"checkpoint": path, "callback": lambda count, loss: weights.update({count: model.net.weight.clone()})}
    losses = train(model, states["states"], states["times"], steps=25, **options)
    assert list(weights) == list(range(13, 26))
    assert torch.equal(weights[13], stored["weight"])
    assert losses[:12] == stored["losses"].tolist()
    assert losses[-1] < losses[12]
