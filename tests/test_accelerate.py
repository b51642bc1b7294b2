"""Tests which models `accelerate` fuses or rejects, and how it handles later changes to a model."""

from copy import deepcopy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fe_fast
from fe_fast import UnsupportedModel
from fe_fast.backends.selection import CPP
from fe_fast.dropin.fused_forward import FusedForward
from fe_fast.tracing import match

from .compare import assert_near
from .foreign import Basis, BatchedBasis, Stepper, mlp, stack_outputs

X = torch.randn(4, 50, 2)
U = torch.randn(4, 50, 3)
DT = torch.rand(4, 50)
SCALE = 0.5


def assert_matches_unfused(model, inputs, expect_fused=True):
    """Compares outputs and parameter gradients with those of the individual nets."""
    with mock.patch.object(CPP, "integrate", wraps=CPP.integrate) as kernel:
        actual = model(inputs)
    expected = stack_outputs(model.nets, inputs)
    assert kernel.called == expect_fused
    assert_near(actual, expected, 1e-5)

    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    actual_gradients = torch.autograd.grad(actual.square().sum(), parameters)
    expected_gradients = torch.autograd.grad(expected.square().sum(), parameters)
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert_near(actual_gradient, expected_gradient, 1e-4)


def step_heun_with_controls(net, x, u, dt):
    h = dt.unsqueeze(-1)
    k1 = net(torch.cat([u, x, torch.zeros_like(h)], -1))
    k2 = net(torch.cat([u, x + h * k1, h], -1))
    return x + h * (k1 + k2) / 2


def step_three_eighths(net, x, dt):
    h = dt[..., None]
    k1 = net(x)
    k2 = net(x + h * k1 / 3)
    k3 = net(x + h * (k2 - k1 / 3))
    k4 = net(x + h * (k1 - k2 + k3))
    return h / 8 * (k1 + 3 * (k2 + k3) + k4)


def step_with_global_scale(net, x, dt):
    return SCALE * dt[..., None] * net(x)


def build_stepper_basis(integrator, n_inputs=2):
    return Basis(Stepper([n_inputs, 16, 2], integrator) for _ in range(4))


def build_accelerated_basis():
    return fe_fast.accelerate(Basis(mlp([2, 16, 16, 2]) for _ in range(6)))


@pytest.mark.parametrize(
    ("integrator", "n_inputs", "inputs"), [(step_heun_with_controls, 6, (X, U, DT)), (step_three_eighths, 2, (X, DT))]
)
def test_custom_integrator(integrator, n_inputs, inputs):
    assert_matches_unfused(fe_fast.accelerate(build_stepper_basis(integrator, n_inputs)), inputs)


def step_with_slices(net, x, dt):
    h, u = dt[..., None], x[..., 2:5]
    k1 = net(torch.cat([torch.zeros_like(h), x], -1))
    k2 = net(torch.cat([h / 2, torch.cat([x[..., :2] + h / 2 * k1, u], -1)], -1))
    return h * k2


def step_with_controls_first(net, x, dt):
    u, state = x.split([3, 2], dim=-1)
    k1 = net(x)
    return state + dt[..., None] * net(torch.cat([u, state + dt[..., None] * k1], -1))


def step_returning_controls(net, x, dt):
    return torch.cat([x[..., :-3] + step_with_slices(net, x, dt), x[..., -3:]], -1)


def step_with_zero_control_derivative(net, x, dt):
    k1 = torch.cat([net(x), torch.zeros_like(x[..., 2:])], -1)
    k2 = nn.functional.pad(net(x + dt[..., None] * k1), (0, 3))
    return x + dt[..., None] * (k1 + k2) / 2


def step_with_selected_columns(net, x, dt):
    state, h = x.narrow(-1, 0, 2), x[..., 4, None]
    return h * net(torch.cat([state + h * net(x[..., [0, 1, 3]]), x.unbind(-1)[3].unsqueeze(-1)], -1))


def step_on_matrix(net, x, dt):
    return dt[:, None] * net(torch.cat([x[:, :2] + dt[:, None] * net(x), x[:, 2:]], 1))


XU = torch.cat([X, U], -1)


@pytest.mark.parametrize(
    ("integrator", "n_inputs", "inputs", "needs_example"),
    [
        (step_with_slices, 6, (XU, DT), False),
        (step_with_controls_first, 5, (XU, DT), False),
        (step_returning_controls, 6, (XU, DT), False),
        (step_with_zero_control_derivative, 5, (XU, DT), False),
        (step_with_global_scale, 5, (XU, DT), False),
        (step_on_matrix, 5, (XU.flatten(0, 1), DT.flatten()), False),
        (step_with_selected_columns, 3, (XU, DT), True),
        (lambda net, u, x, dt: step_heun_with_controls(net, x, u, dt), 6, (U, X, DT), True),
        (lambda net, x: net(x[..., 1:4]), 3, (XU,), True),
    ],
)
def test_integrator_that_slices_its_input(integrator, n_inputs, inputs, needs_example):
    model = fe_fast.accelerate(build_stepper_basis(integrator, n_inputs), example=inputs if needs_example else None)
    assert_matches_unfused(model, inputs)
    inputs = (inputs[0].clone().requires_grad_(), *inputs[1:])
    results = model(inputs), stack_outputs(model.nets, inputs)
    assert_near(*(torch.autograd.grad(result.square().sum(), inputs[0])[0] for result in results), 1e-5)


@pytest.mark.parametrize(
    ("integrator", "message"),
    [
        (lambda net, x, dt: net(x[:10]), "only fixed columns"),
        (lambda net, x, dt: dt[..., :10, None] * net(x), "only fixed columns"),
        (lambda net, x, dt: net(x) / x.shape[0], "differs from the fused op"),
        (lambda net, x, dt: net(x)[..., :1], "slices the output"),
    ],
)
def test_dependence_on_batch_or_output_columns_is_refused(integrator, message):
    with pytest.raises(UnsupportedModel, match=message):
        fe_fast.accelerate(build_stepper_basis(integrator))


def test_nonstandard_inputs_require_example():
    def step_with_two_controls(net, x, u1, u2, dt):
        return dt[..., None] * net(torch.cat([x, u1, u2], -1))

    model = build_stepper_basis(step_with_two_controls, n_inputs=8)
    with pytest.raises(UnsupportedModel, match="fails on inputs"):
        fe_fast.accelerate(model)
    inputs = (X, U, -U, DT)
    assert_matches_unfused(fe_fast.accelerate(model, example=inputs), inputs)


@pytest.mark.parametrize("container", [list, nn.ModuleList])
def test_mlp_list(container):
    nets = container(mlp([2, 16, 2]) for _ in range(8))
    accelerated = fe_fast.accelerate(nets)
    assert list(accelerated) == list(nets)
    with mock.patch.object(CPP, "integrate", wraps=CPP.integrate) as kernel:
        assert_near(accelerated(X), stack_outputs(nets, X), 1e-5)
    assert kernel.called


class Clamped(nn.Sequential):
    def forward(self, x):
        return super().forward(x).clamp(-1e6, 1e6)  # random test inputs never reach these bounds


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.abs().max() < 100 else x


class Transposed(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(0, 1).reshape(x.shape))


def build_net_with_hook():
    net = mlp([2, 8, 2])
    net[0].register_forward_hook(lambda *_: None)
    return net


# Maps the expected error message to a function that builds the unsupported net.
UNSUPPORTED_NETS = {
    r"nets.1.2 \(Dropout\)": lambda: nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2)).eval(),
    r"nets.1 \(Clamped\) calls clamp": lambda: Clamped(*mlp([2, 8, 2])),
    r"nets.1 \(Branching\) calls abs": lambda: Branching(*mlp([2, 8, 2])),
    "differs from the fused op on random inputs": lambda: Transposed(*mlp([2, 8, 2])),
    "net 1 differs from net 0 in its architecture": lambda: mlp([2, 9, 2]),
    "calls leaky_relu": lambda: mlp([2, 8, 2], nn.LeakyReLU),
    "calls gelu with": lambda: mlp([2, 8, 2], lambda: nn.GELU("tanh")),
    "net 1 ends with tanh": lambda: mlp([2, 8, 2]).append(nn.Tanh()),
    r"nets.1.0 \(Linear\) has hooks": build_net_with_hook,
    "is torch.float64": lambda: mlp([2, 8, 2]).double(),
}


@pytest.mark.parametrize("message", UNSUPPORTED_NETS)
def test_unsupported_model_raises_without_side_effects(message):
    model = nn.Module()
    model.basis_functions = mlp([2, 8, 2])
    build_unsupported_net = UNSUPPORTED_NETS[message]
    model.average_function = Basis([mlp([2, 8, 2]), build_unsupported_net()])
    expected_attributes = [vars(module).copy() for module in model.modules()]
    random_state = torch.get_rng_state()
    with pytest.raises(UnsupportedModel, match=f"average_function: .*{message}"):
        fe_fast.accelerate(model)
    assert [vars(module) for module in model.modules()] == expected_attributes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_native_models_not_patched():
    for model in fe_fast.GroupedMLP([2, 2]), fe_fast.FunctionEncoder():
        assert "forward" not in vars(fe_fast.accelerate(model))


def test_single_net_single_sample_not_fused():
    net = fe_fast.accelerate(mlp([2, 256, 256, 2]))
    net = fe_fast.accelerate(net)  # a second call is allowed
    with mock.patch.object(CPP, "integrate") as kernel:
        for _ in range(2):
            assert torch.equal(net(X[0, :1]), nn.Sequential.forward(net, X[0, :1]))
    assert not kernel.called


# Maps a name to (a function that mutates the model, whether the model is still fused afterwards).
MUTATIONS = {
    "scale weights": (lambda model: model.nets[1][0].weight.data.mul_(2), True),
    "replace parameter": (lambda model: setattr(model.nets[1][0], "bias", nn.Parameter(torch.ones(16))), True),
    "append net": (lambda model: model.nets.append(mlp([2, 16, 16, 2])), True),
    "delete net": (lambda model: model.nets.__delitem__(0), True),
    "replace forward": (lambda model: setattr(model.nets[1][1], "forward", torch.sin), False),
    "freeze net": (lambda model: model.nets[0].requires_grad_(False), True),
    "replace activation": (lambda model: model.nets[1].__setitem__(1, nn.ELU()), False),
    "register hook": (lambda model: model.nets[1].register_forward_hook(lambda module, x, y: 2 * y), False),
    "apply weight norm": (lambda model: nn.utils.parametrizations.weight_norm(model.nets[0][0]), False),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_after_accelerate(name):
    model = build_accelerated_basis()
    mutate_model, expect_fused = MUTATIONS[name]
    assert_matches_unfused(model, X)
    mutate_model(model)
    assert_matches_unfused(model, X, expect_fused)


def test_changing_global_retraces_with_backoff(monkeypatch):
    model = fe_fast.accelerate(build_stepper_basis(step_with_global_scale))
    with mock.patch.object(match, "Tracer", wraps=match.Tracer) as tracer:
        for call_index in range(100):
            monkeypatch.setitem(globals(), "SCALE", 1.0 + call_index)
            assert_near(model((X, DT)), stack_outputs(model.nets, (X, DT)), 1e-5)
    assert tracer.call_count < 8


def test_other_shapes_and_dtypes():
    model = fe_fast.accelerate(build_stepper_basis(step_three_eighths))
    assert_matches_unfused(model, (X[0], DT[0]))
    assert_matches_unfused(model, (X, torch.tensor(0.1)))
    assert_matches_unfused(model, (X, DT[:, :1]), expect_fused=False)
    assert_matches_unfused(model.double(), (X.double(), DT.double()))
    with pytest.raises(RuntimeError, match="dtype"):
        model((X, DT))


def test_transforms_and_autocast():
    model = build_accelerated_basis()

    def unfused_forward(x):
        return stack_outputs(model.nets, x)

    transforms = (
        torch.func.jacrev,
        lambda function: torch.autocast("cpu")(function),
        lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    )
    for transform in transforms:
        actual = transform(model)(X[0])
        expected = transform(unfused_forward)(X[0])
        assert_near(actual, expected, 1e-6)

    doubled_parameters = {name: 2 * parameter for name, parameter in model.named_parameters()}
    actual = torch.func.functional_call(model, doubled_parameters, X)
    for parameter in model.parameters():
        parameter.data *= 2
    assert_near(actual, model(X), 1e-5)


def test_load_pickle_from_released_version():
    fixture = torch.load(Path(__file__).parent / "fixtures" / "training_1.pt", weights_only=False)
    model = fixture["accelerated"]
    assert isinstance(model.forward, FusedForward)
    assert_near(model(fixture["x"]), fixture["features"], 1e-5)


def test_pickle_state_keys():
    model = build_accelerated_basis()
    model(X)  # fills the trace cache, which must not be pickled
    assert model.forward.__getstate__() == {"owner": model, "method": "forward", "nets": ""}


@pytest.mark.parametrize("control", [torch.tensor(0.7), U[..., 0]], ids=["shared", "per sample"])
def test_scalar_control_is_fused(control):
    def step_with_scalar_control(net, x, u, dt):
        return dt[..., None] * net(torch.cat([x, u.expand(x.shape[:-1])[..., None]], -1))

    model = build_stepper_basis(step_with_scalar_control, n_inputs=3)
    inputs = (X, control, DT)
    assert_matches_unfused(fe_fast.accelerate(model, example=inputs), inputs)


def test_batched_module_with_separate_state_and_control_arguments():
    original = BatchedBasis([5, 9, 9, 2], k=4).double()
    x, controls = X.double(), U.double().requires_grad_()
    model = fe_fast.accelerate(deepcopy(original), example=(x, controls))
    with fe_fast.trace_dispatch() as calls:
        actual = model(x, controls)
    expected = original(x, controls)
    assert [call.op for call in calls] == ["increments"]
    assert_near(actual, expected, 1e-12)

    actual_gradients = torch.autograd.grad(actual.square().sum(), [controls, *model.parameters()])
    expected_gradients = torch.autograd.grad(expected.square().sum(), [controls, *original.parameters()])
    for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
        assert_near(actual_gradient, expected_gradient, 1e-10)
