"""`physics`, `learned` and `ignored` in the models, against the float64 reference and a simulated unicycle."""

import copy
import pickle
from functools import cache
from typing import Any, NamedTuple

import pytest
import torch
from torch.testing import assert_close

import fe_fast
from fe_fast.core.expression import MAX_NODE_COUNT
from fe_fast.models import storage
from fe_fast.models.calibration import Noise

from . import model_reference, reference
from .model_reference import KINDS, UNICYCLE, build_model, compute_kinematics, draw_coefficients, randomize_units

FAMILIES = KINDS[:2]
DT, STEP_COUNT, TRAINING_STEPS = 0.1, 40, 100
TIMES = DT * torch.arange(STEP_COUNT + 1, dtype=torch.float64)
OFFSETS = [100, 5e6]


class Trained(NamedTuple):
    model: Any
    states: torch.Tensor  # [R, T, 4], of a system that training has not seen
    controls: torch.Tensor

    def adapt(self, states=None):
        """As a tuple of arguments, which is empty for a `NeuralODE`."""
        if isinstance(self.model, fe_fast.NeuralODE):
            return ()
        return (self.model.adapt((self.states if states is None else states)[0], TIMES, self.controls[0]),)


def simulate_unicycles(masses, run_count, generator):
    """States `[S, R, T, 4]` and controls, by the reference's RK4."""

    def field(inputs):
        x, u = inputs[..., :4], inputs[..., 4:]
        acceleration = (2 * u[..., 0] - x[..., 3]) / masses[:, None]
        return compute_kinematics(x, u) + acceleration[..., None] * torch.tensor([0, 0, 0, 1])

    x0 = torch.randn(len(masses), run_count, 4, generator=generator).double()
    controls = torch.randn(len(masses), run_count, STEP_COUNT // 4, 2, generator=generator).repeat_interleave(4, dim=2)
    return reference.rollout([field], x0, TIMES, controls=controls.double(), substeps=2), controls


def move_origin(states, offset):
    return states + torch.tensor([offset, -offset, 0, 0], dtype=torch.float64)


@cache
def train_unicycle(kind, offset=0, steps=TRAINING_STEPS):
    generator = torch.Generator().manual_seed(0)
    masses = torch.full((8,), 1.2) if kind == "NeuralODE" else torch.linspace(0.7, 2, 8)
    states, controls = simulate_unicycles(masses, 3, generator)
    torch.manual_seed(0)
    model = build_model(kind, width=16, physics=compute_kinematics, **UNICYCLE)
    fe_fast.train(model, move_origin(states, offset), TIMES, controls, progress=False, steps=steps, loss="integral")
    test_states, test_controls = simulate_unicycles(torch.tensor([1.2]), 4, generator)
    return Trained(model.requires_grad_(False), test_states[0], test_controls[0])


def compute_coupled_physics(x, u):
    """It reads an ignored state, and adds to a learned one."""
    return compute_kinematics(x, u) - 0.3 * torch.stack([0 * x[..., 0]] * 3 + [x[..., 0].tanh() * u[..., 0]], dim=-1)


@pytest.mark.slow_in_interpreter
@pytest.mark.parametrize("control_history", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_rollout_matches_reference(backend, kind, control_history):
    model = build_model(kind, physics=compute_coupled_physics, control_history=control_history, **UNICYCLE)
    coefficients, x0, controls = draw_coefficients(randomize_units(model)), 3 * torch.randn(4), torch.randn(4, 2)
    field, expected = model_reference.build_field(model, *coefficients, physics=compute_coupled_physics), [x0.double()]
    for step in range(4):
        history = controls[[step, max(step - 1, 0)][: control_history + 1]].double()
        expected.append(model_reference.take_step(field, expected[-1], history, DT, model.max_step))
    actual = model.to(backend.device).rollout(x0, TIMES[:5], *coefficients, controls)
    assert_close(actual.cpu().double(), torch.stack(expected), atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_trained_model_predicts_unseen_system(kind):
    trained = model, states, controls = train_unicycle(kind, steps=800)
    errors = model.rollout(states[1:, 0], TIMES, *trained.adapt(), controls[1:]) - states[1:]
    assert errors[..., 2].abs().max() < 1e-5  # the heading follows from the physics alone
    assert errors.square().mean().sqrt() < 0.05 * (states - states[:, :1]).square().mean().sqrt()


def test_multiple_shooting_trains_with_physics():
    states, controls = simulate_unicycles(torch.tensor([1.2]), 2, torch.Generator().manual_seed(0))
    model = build_model("NeuralODE", physics=compute_kinematics, **UNICYCLE)
    fe_fast.train(model, states[0], TIMES, controls[0], progress=False, group_size=5, steps=40)
    assert_close(model.rollout(states[0, :, 0], TIMES, controls[0]), states[0], atol=0.1, rtol=0)


def run_online(model, states, controls):
    estimator = model.online()
    for step in range(STEP_COUNT // 2):
        estimator.update(states[step], states[step + 1], DT, controls[step])
    assert estimator.skipped == 0
    return estimator.coefficients


@pytest.mark.parametrize("kind", FAMILIES)
def test_adapt_and_online_recover_reference_coefficients(kind):
    model, states, controls = train_unicycle(kind)
    model = copy.deepcopy(model)
    model.calibration.set_noise(Noise(torch.full((4,), 1e-6), torch.zeros(4)))  # the recording below is exact
    heavy_states, heavy_controls = simulate_unicycles(torch.tensor([1.7]), 1, torch.Generator().manual_seed(1))
    expected = model.adapt(heavy_states[0, 0], TIMES, heavy_controls[0, 0])
    field, recording = model_reference.build_field(model, expected, compute_kinematics), [states[0, 0]]
    for control in controls[0].double():
        recording.append(model_reference.take_step(field, recording[-1], control[None], DT, model.max_step))
    recording = torch.stack(recording)

    def compute_error(coefficients):
        return (model.rollout(recording[0], TIMES, coefficients, controls[0]) - recording).abs().max()

    assert compute_error(expected) < 1e-4
    assert compute_error(model.adapt(recording, TIMES, controls[0])) < 0.05 * compute_error(model.prior.mean)
    assert compute_error(run_online(model, recording, controls[0])) < 0.1 * compute_error(model.prior.mean)


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("kind", KINDS)
def test_inference_invariant_to_origin(kind, offset):
    trained = model, states, controls = train_unicycle(kind)
    moved, coefficients, tolerance = move_origin(states, offset), trained.adapt(), {"atol": 1e-5, "rtol": 1e-4}
    assert_close(trained.adapt(moved), coefficients, **tolerance)
    if kind in FAMILIES:
        assert_close(run_online(model, moved[0], controls[0]), run_online(model, states[0], controls[0]), **tolerance)
    for method, arguments in [
        (model.predict, (TIMES, *coefficients, controls)),
        (model.linearize, (DT, *coefficients, controls[:, 0])),
    ]:
        (actual, *actual_rest), (expected, *expected_rest) = (method(x[:, 0], *arguments) for x in (moved, states))
        assert_close([move_origin(actual, -offset), *actual_rest], [expected, *expected_rest], **tolerance)


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("kind", KINDS)
def test_training_invariant_to_origin(kind, offset):
    predictions = []
    for model, states, controls in train_unicycle(kind, 0, 8), train_unicycle(kind, offset, 8):
        coefficients = (model.prior.mean,) if kind in FAMILIES else ()
        predictions.append(model.rollout(states[:, 0], TIMES, *coefficients, controls))
    assert_close(*predictions, atol=1e-3, rtol=1e-3)  # the optimiser amplifies rounding


@pytest.mark.parametrize("kind", KINDS)
def test_save_load_round_trip_without_function(kind, tmp_path, monkeypatch):
    trained = model, states, controls = train_unicycle(kind)
    model.save(tmp_path / "model.safetensors")
    monkeypatch.delattr("fe_fast.models.structure.trace_physics")
    arguments = states[:, 0], TIMES, *trained.adapt(), controls
    assert model.calibration.interval_fit is not None
    for other in type(model).load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model)):
        assert_close(other.predict(*arguments), model.predict(*arguments), atol=0, rtol=0)


def test_physics_constants_are_copied():
    gain = torch.tensor(2.0)
    model = build_model("NeuralODE", d=1, m=0, physics=lambda x: -gain * x)
    expected = model.rollout([1.0], TIMES)
    gain.zero_()
    assert_close(model.rollout([1.0], TIMES), expected, atol=0, rtol=0)


GRAPH_FAULTS = {
    "unknown operation": lambda graph: graph | {"nodes": [*graph["nodes"], ["erf", [0], 0.0]]},
    "forward reference": lambda graph: graph | {"nodes": [*graph["nodes"], ["sin", [len(graph["nodes"])], 0.0]]},
    "operand count": lambda graph: graph | {"nodes": [*graph["nodes"], ["add", [0], 0.0]]},
    "output index": lambda graph: graph | {"outputs": [10**6] * 4},
    "output count": lambda graph: graph | {"outputs": graph["outputs"][:3]},
    "input count": lambda graph: graph | {"n_inputs": 10**9},
    "node count": lambda graph: graph | {"nodes": graph["nodes"] + [["sin", [0], 0.0]] * MAX_NODE_COUNT},
    "missing key": lambda graph: {"nodes": graph["nodes"]},
    "text": lambda graph: "lambda x, u: x",
}


@pytest.mark.parametrize("fault", [None, *GRAPH_FAULTS])
@pytest.mark.parametrize("kind", KINDS)
def test_invalid_graph_in_file_is_refused(kind, fault, tmp_path):
    """The checksum is valid, so the graph's own validation is what refuses it."""
    model, path = train_unicycle(kind).model, tmp_path / "model.safetensors"
    config = copy.deepcopy(model.config)
    if fault is None:
        config["physics"]["nodes"].append(["sin", [0], 0.0])
    else:
        config["physics"] = GRAPH_FAULTS[fault](config["physics"])
    storage.write_model_file(path, model.to_model_file()._replace(config=config))
    if fault is None:
        assert len(type(model).load(path).structure.physics.nodes) == len(model.structure.physics.nodes) + 1
        return
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        type(model).load(path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"physics": lambda x, u: x.erf()}, fe_fast.UnsupportedModel, "erf"),
        ({"physics": lambda x, u: x + torch.randn_like(x)}, fe_fast.UnsupportedModel, "randn"),
        ({"physics": lambda x, u: x if x.sum() > 0 else -x}, fe_fast.UnsupportedModel, "cannot trace physics"),
        ({"physics": lambda x, u: u}, ValueError, "shape"),
        ({"physics": 3}, TypeError, "physics"),
        ({"learned": ()}, ValueError, "learned must name"),
        ({"learned": (4,)}, ValueError, "learned must be indices"),
        ({"ignored": 0}, TypeError, "ignored must be a sequence"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_invalid_structure_is_refused(kind, options, error, message):
    with pytest.raises(error, match=message):
        build_model(kind, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_all_calls_use_compiled_backend(cpu_backend, kind):
    if cpu_backend.name != "cpp":
        pytest.skip("it needs the C++ kernels")
    with fe_fast.use_backend("auto"), fe_fast.trace_dispatch() as calls:
        trained = model, states, controls = train_unicycle.__wrapped__(kind, steps=2)
        model.predict(states[:, 0], TIMES, *trained.adapt(), controls)
        if kind in FAMILIES:
            run_online(model, states[0], controls[0])
    assert {call.backend for call in calls} == {"cpp"}
