"""Runs an op and the reference on the same inputs, and compares values and gradients."""

from dataclasses import dataclass

import torch

import fe_fast
from fe_fast.ops.sensitivities import sensitivities

from . import reference

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}


def assert_near(actual, expected, tolerance, label="value"):
    """`tolerance` is relative to the largest entry of `expected`, since small entries result from cancellation."""
    assert actual.shape == expected.shape, f"{label}: expected shape {expected.shape}, got {actual.shape}"
    if expected.numel():
        expected = expected.detach().cpu().double()
        error = (actual.detach().cpu().double() - expected).abs().max()
        max_error = tolerance * expected.abs().max().clamp(min=1e-3)
        assert error <= max_error, f"{label}: expected an error of at most {max_error:.2e}, got {error:.2e}"


def make_noncontiguous(tensor):
    """Returns a copy whose axes are in reverse order in memory, with a smallest stride of 2."""
    if tensor.ndim == 0:
        return tensor
    reversed_axes = list(reversed(range(tensor.ndim)))
    interleaved = torch.stack([tensor.permute(reversed_axes)] * 2, -1)
    return interleaved[..., 1].permute(reversed_axes)


def assert_matches(op, reference_op, inputs, grad_input_names, backend, dtype, noncontiguous=False, tolerance_scale=1):
    """Compares the output and gradients of `op` with those of `reference_op` in float64.

    `inputs` maps argument names to tensors or None. Gradients are checked for those in `grad_input_names`. With
    `noncontiguous`, `op` receives non-contiguous inputs and a non-contiguous `grad_output`.
    """
    tolerance = tolerance_scale * TOLERANCE[dtype]
    actual_inputs, reference_inputs = {}, {}
    for name, value in inputs.items():
        if value is None:
            actual_inputs[name] = reference_inputs[name] = None
            continue
        value = value.detach().to(dtype)
        device_value = value.to(backend.device)
        device_copy = make_noncontiguous(device_value) if noncontiguous else device_value.clone()
        actual_inputs[name] = device_copy.requires_grad_(name in grad_input_names)
        reference_inputs[name] = value.double().clone().requires_grad_(name in grad_input_names)
    original_inputs = {name: value.detach().clone() for name, value in actual_inputs.items() if value is not None}

    actual = op(**actual_inputs)
    expected = reference_op(**reference_inputs)
    assert actual.dtype == dtype
    assert_near(actual, expected, tolerance)

    names = [name for name in grad_input_names if inputs.get(name) is not None]
    if names:
        grad_output = torch.randn(expected.shape).to(dtype)
        device_grad_output = grad_output.to(backend.device)
        if noncontiguous:
            device_grad_output = make_noncontiguous(device_grad_output)
        actual_grads = torch.autograd.grad(actual, [actual_inputs[name] for name in names], device_grad_output)
        expected_grads = torch.autograd.grad(expected, [reference_inputs[name] for name in names], grad_output.double())
        for name, actual_grad, expected_grad in zip(names, actual_grads, expected_grads, strict=True):
            assert_near(actual_grad, expected_grad, tolerance, f"gradient of {name}")

    for name, original in original_inputs.items():
        assert torch.equal(original, actual_inputs[name]), f"input {name} was modified in place"


@dataclass
class Shape:
    """The sizes and options from which a `GroupedMLP` and its reference nets are built."""

    d: int = 2  # state dimension
    hidden: tuple = (17, 9)
    k: int = 3  # nets
    m: int = 0  # control dimension
    activation: str = "tanh"
    bias: bool = True
    time_input: str | None = None
    input_map: tuple | None = None

    @property
    def n_inputs(self):
        return self.d + self.m + (self.time_input is not None)

    @property
    def sizes(self):
        input_map = self.input_map or ()
        return [self.n_inputs + input_map.count("sincos") - input_map.count("ignore"), *self.hidden, self.d]

    def net(self, weight=None, **factory_kwargs):
        net = fe_fast.GroupedMLP(self.sizes, self.k, self.activation, self.input_map, self.bias, **factory_kwargs)
        if weight is not None:
            del net.weight
            net.weight = weight
        return net

    def reference_nets(self, weight):
        return [reference.mlp(row, self.sizes, self.activation, self.bias, self.input_map) for row in weight]


def check_evaluate(shape, batch, backend, dtype, grad_input_names=("weight", "x"), noncontiguous=False):
    def op(weight, x):
        return shape.net(weight)(x)

    def reference_op(weight, x):
        return torch.stack([net(x) for net in shape.reference_nets(weight)], -1)

    inputs = {"weight": shape.net().weight, "x": torch.randn(*batch, shape.n_inputs)}
    assert_matches(op, reference_op, inputs, grad_input_names, backend, dtype, noncontiguous)


def check_increments(
    shape, batch, backend, dtype, method="rk4", grad_input_names=("weight", "x", "controls"), noncontiguous=False
):
    options = {"method": method, "time_input": shape.time_input}
    inputs = {
        "weight": shape.net().weight,
        "x": torch.randn(*batch, shape.d),
        "dt": torch.rand(batch) - 0.3,
        "controls": torch.randn(*batch, shape.m) if shape.m else None,
        "t": torch.randn(batch) if shape.time_input == "absolute" else None,
    }

    def op(weight, **arguments):
        return fe_fast.increments(shape.net(weight), **arguments, **options)

    def reference_op(weight, **arguments):
        return reference.increments(shape.reference_nets(weight), **arguments, **options)

    assert_matches(op, reference_op, inputs, grad_input_names, backend, dtype, noncontiguous)


def make_rollout_inputs(shape, batch, steps, per_dim=False, shared=()):
    """Returns random rollout arguments. Those named in `shared` have batch axes of size 1, and so broadcast."""

    def get_batch_shape(name):
        return (1,) * len(batch) if name in shared else batch

    coefficient_rows = shape.d if per_dim else 1
    return {
        "weight": shape.net().weight,
        "x0": torch.randn(*get_batch_shape("x0"), shape.d),
        "times": (torch.rand(*get_batch_shape("times"), steps + 1) * 0.4 - 0.1).cumsum(-1),
        "coefficients": torch.randn(*get_batch_shape("coefficients"), coefficient_rows, shape.k) / shape.k**0.5,
        "controls": torch.randn(*get_batch_shape("controls"), steps, shape.m) if shape.m else None,
    }


ROLLOUT_GRAD_INPUTS = ("weight", "x0", "coefficients", "controls")


def check_rollout(
    shape,
    batch,
    backend,
    dtype,
    steps=2,
    per_dim=False,
    shared=(),
    grad_input_names=ROLLOUT_GRAD_INPUTS,
    noncontiguous=False,
    **options,
):
    options["time_input"] = shape.time_input
    inputs = make_rollout_inputs(shape, batch, steps, per_dim, shared)
    batched_inputs = [value for name, value in inputs.items() if name != "weight" and value is not None]
    broadcast_batch = torch.broadcast_shapes(*[value.shape[: len(batch)] for value in batched_inputs])

    def op(weight, **arguments):
        return fe_fast.rollout(shape.net(weight), **arguments, **options)

    def reference_op(weight, x0, **arguments):
        return reference.rollout(shape.reference_nets(weight), x0.expand(*broadcast_batch, -1), **arguments, **options)

    assert_matches(op, reference_op, inputs, grad_input_names, backend, dtype, noncontiguous)


SEED_NAMES = {"x0": "x0_tangents", "coefficients": "coefficient_tangents", "controls": "control_tangents"}


def check_sensitivities(
    shape,
    batch,
    backend,
    dtype,
    n=3,
    steps=2,
    seeded=tuple(SEED_NAMES),
    per_dim=False,
    shared_seeds=False,
    noncontiguous=False,
    reference_options=None,
    tolerance=None,
    **options,
):
    """With `shared_seeds`, the seeds have no batch axes, and the controls' seed has one row for all steps."""
    inputs = make_rollout_inputs(shape, batch, steps, per_dim)
    seeds = {}
    for name in seeded:
        if inputs[name] is not None:
            seed_shape = inputs[name].shape[len(batch) :] if shared_seeds else inputs[name].shape
            seeds[name] = torch.randn(*((1, shape.m) if shared_seeds and name == "controls" else seed_shape), n)

    def convert(tensors, dtype, device, copy=torch.clone):
        return {name: copy(value.detach().to(device, dtype)) for name, value in tensors.items() if value is not None}

    def reference_op(weight, **arguments):
        all_options = options if reference_options is None else reference_options
        return reference.rollout(shape.reference_nets(weight), **arguments, **all_options, time_input=shape.time_input)

    expected = reference.differentiate(reference_op, *(convert(part, torch.float64, "cpu") for part in (inputs, seeds)))
    arguments = inputs | {SEED_NAMES[name]: seed for name, seed in seeds.items()}
    arguments = convert(arguments, dtype, backend.device, make_noncontiguous if noncontiguous else torch.clone)
    actual = sensitivities(shape.net(arguments.pop("weight")), **arguments, **options, time_input=shape.time_input)
    for label, actual_part, expected_part in zip(("states", "tangents"), actual, expected, strict=True):
        assert actual_part.dtype == dtype
        assert_near(actual_part, expected_part, tolerance or TOLERANCE[dtype], label)
