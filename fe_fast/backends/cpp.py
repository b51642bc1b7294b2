"""The `cpp` backend: hands addresses to the kernels of csrc/, which run on torch's own thread pool."""

import importlib
from functools import cache, lru_cache
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..core._compat import get_parallel_for_address
from ..core.architecture import ACTIVATIONS, Architecture
from ..core.expression import OPERATIONS, Expression
from ..core.expression_derivatives import SparseJacobian, build_jacobian
from ..core.operands import Gradients, NeedsInputGrad, make_dense
from ..core.problem import (
    RIDGE_GROWTH,
    RIDGE_RETRIES,
    SINGULAR_TOLERANCE,
    Estimation,
    Integration,
    Problem,
    Regression,
    Sensitivity,
    ShootingLoss,
    StepControl,
    VectorField,
    get_input_and_field,
)
from ..core.tableaus import Tableau
from .interface import CompiledBackend, Kernel

# Activations are kept for the backward pass up to this many bytes a call, and recomputed beyond it.
# More would fall out of the cache and come from the allocator as fresh pages, which costs as much as recomputing.
ACTIVATION_BUDGET = 30 * 2**20
_SIGN_BITS_FACTOR = 8  # times the budget: a byte of sign bits saves far more work than a byte of activations
MIX_CODES = {"none": 0, "field": 1, "step": 2}
_ABSENT = (0, 0)


def list_instruction_sets() -> list[str]:
    """Those that this CPU can run, best first. torch's ATEN_CPU_CAPABILITY narrows the list."""
    wider = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return [*wider, "portable"]


def load_kernel(instruction_set: str) -> Kernel:
    module = importlib.import_module(f"{__package__}._cpu_{instruction_set}")
    module.use_thread_pool(get_parallel_for_address())
    return Kernel(instruction_set, module)


class CppBackend(CompiledBackend):
    """Its kernel is the extension module of one instruction set."""

    name = "cpp"

    def __init__(self) -> None:
        self.unavailable_reason: str | None = None
        self.kernel = Kernel("missing")
        try:
            self.kernel = load_kernel(list_instruction_sets()[0])
        except ModuleNotFoundError:
            self.unavailable_reason = (
                "fe_fast was installed without its C++ kernels; "
                "install GCC or Clang and Python's headers, and reinstall"
            )
        # ctypes raises the last two if torch's library cannot be opened or lacks the symbol.
        except (ImportError, OSError, AttributeError) as error:
            self.unavailable_reason = (
                f"fe_fast's C++ kernels failed to load ({type(error).__name__}: {error}); "
                "reinstall fe_fast from source in this environment, with torch 2.11 or later"
            )

    def get_status(self) -> str:
        return self.unavailable_reason or f"available ({self.kernel.name}, {torch.get_num_threads()} threads)"

    def get_unsupported_reason(self, like: Tensor, field: VectorField | None) -> str | None:
        if not like.is_cpu:
            return f"the C++ kernels run on the CPU, and the tensors are on {like.device}"
        if like.dtype is not torch.float32 and like.dtype is not torch.float64:
            return f"the C++ kernels take float32 and float64, and the tensors are {like.dtype}"
        return self.unavailable_reason

    def get_missing_feature_reason(self, field: VectorField, problem: Problem) -> str | None:
        if problem.physics is None:
            return None
        jacobian = _get_jacobian(problem.physics.key)
        return jacobian if isinstance(jacobian, str) else None

    def select_tangent_kernel(self, call: Sensitivity, allows_torch: bool) -> Kernel | str:
        return self.get_unsupported_reason(call.operands.x, None) or self.kernel

    def select_kernel(self, call: Integration | Regression, allows_torch: bool) -> Kernel | str:
        return self.get_unsupported_reason(*get_input_and_field(call)) or self.kernel

    def integrate(self, kernel: Kernel, call: Integration) -> tuple[Tensor, Tensor | None]:
        (architecture, weight), problem, _, needs = call
        result = weight.new_empty(*problem.get_result_shape(architecture.n_outputs, weight.shape[0]))
        batch, threads, tape = prod(problem.batch), torch.get_num_threads(), None
        native_problem, _keep_alive = build_problem(kernel.launcher, call, batch)
        native_needs = _convert_needs(kernel.launcher, needs)
        tape_size = 0
        if any(needs) and not problem.control:
            keeps_signs = architecture.activation == "relu" and not needs.weight
            budget = ACTIVATION_BUDGET * (_SIGN_BITS_FACTOR if keeps_signs else 1)
            tape_size = native_problem.get_tape_size(threads, native_needs, budget)
            if not tape_size and architecture.activation == "relu" and needs.weight and (needs.x or needs.controls):
                # The signs alone serve a backward pass that turns out not to need the gradient of the weights.
                native_needs = _convert_needs(kernel.launcher, needs._replace(weight=False))
                tape_size = native_problem.get_tape_size(threads, native_needs, budget)
        if tape_size:
            _warm_allocator()
            tape = result.new_empty(tape_size, dtype=torch.uint8)
        output = _get_rows(result, batch)
        native_problem.forward(threads, output, problem.save_every, get_address(tape), native_needs, tape_size)
        return result, tape

    def integrate_tangents(self, kernel: Kernel, call: Sensitivity) -> tuple[Tensor, Tensor]:
        problem, (x, controls, coefficients) = call.problem, call.seeds
        batch, (result, tangents) = prod(problem.batch), call.allocate_results()
        native_problem, keep_alive = build_problem(kernel.launcher, call, batch)
        has_steps = problem.mix != "none"

        def describe_seed(seed: Tensor | None, core_ndim: int) -> tuple[int, int]:
            return _ABSENT if seed is None else describe_operand(seed, prod(seed.shape[-core_ndim:]), keep_alive)

        native_problem.forward_with_tangents(
            torch.get_num_threads(),
            _get_rows(result, batch),
            _get_rows(tangents, batch),
            problem.save_every,
            tangent_count=tangents.shape[-1],
            x=describe_seed(x, 2),
            controls=describe_seed(controls, 3 if has_steps else 2),
            coefficients=describe_seed(coefficients, 3),
            has_controls_per_step=has_steps and controls is not None and controls.shape[-3] > 1,
        )
        return result, tangents

    def estimate_coefficients(self, kernel: Kernel, call: Estimation) -> tuple[Tensor, Tensor, Tensor]:
        """Each system's offsets, the Cholesky factor of their precision, and its relative error, in float64."""
        recording, (candidate_count, size) = call.recording, call.candidates.shape
        native_problem, _keep_alive = build_problem(kernel.launcher, recording, recording.problem.batch[0])
        start_key = call.start_tableau.key
        _, start_tableau, _ = convert_descriptions(kernel.launcher, recording.field.architecture.key, start_key, None)
        inputs = {
            "control_seed": recording.seeds.controls,
            "coefficient_seed": recording.seeds.coefficients,
            "gain": call.gain,
            "process_variance": call.process_variance,
            "measurement_variance": call.measurement_variance,
            "directions": call.directions,
            "candidates": call.candidates,
        }
        tensors = {name: make_dense(tensor) for name, tensor in inputs.items()}
        for name, shape in ("offsets", (size,)), ("precision_roots", (size, size)), ("relative_errors", ()):
            tensors[name] = call.gain.new_empty(len(call.system_sizes), *shape, dtype=torch.float64)
        native_problem.estimate_coefficients(
            torch.get_num_threads(),
            start_tableau,
            call.settings,
            call.system_sizes,
            offset_count=size,
            candidate_count=candidate_count,
            **{name: get_address(tensor) for name, tensor in tensors.items()},
        )
        return tensors["offsets"], tensors["precision_roots"], tensors["relative_errors"]

    def integrate_backward(
        self, kernel: Kernel, call: Integration, states: Tensor | None, tape: Tensor | None, grad_output: Tensor
    ) -> Gradients:
        batch, gradients = prod(call.problem.batch), call.allocate_gradients()
        native_problem, _keep_alive = build_problem(kernel.launcher, call, batch)
        states, grad_output = make_dense(states), make_dense(grad_output)
        native_problem.backward(
            torch.get_num_threads(),
            _get_rows(states, batch),
            _get_rows(grad_output, batch),
            get_address(tape),
            grad_weight=_get_rows(gradients.weight, batch),
            grad_x=_get_rows(gradients.x, batch),
            grad_controls=_get_rows(gradients.controls, batch),
            grad_coefficients=_get_rows(gradients.coefficients, batch),
        )
        return gradients

    def least_squares(
        self,
        kernel: Kernel,
        regression: Regression,
        ridge: float,
        coefficients: Tensor,
        factors: Tensor | None,
        grams: Tensor | None,
    ) -> None:
        arguments, _keep_alive = _describe_regression(regression)
        outputs = (coefficients.data_ptr(), get_address(factors), get_address(grams))
        policy = ridge, RIDGE_GROWTH, RIDGE_RETRIES, SINGULAR_TOLERANCE
        kernel.launcher.least_squares(arguments, torch.get_num_threads(), *policy, *outputs)

    def least_squares_backward(
        self,
        kernel: Kernel,
        regression: Regression,
        factors: Tensor,
        grad_output: Tensor,
        grad_features: Tensor | None,
        grad_targets: Tensor | None,
    ) -> None:
        arguments, _keep_alive = _describe_regression(regression)
        factors, grad_output = make_dense(factors), make_dense(grad_output)
        addresses = map(get_address, (factors, grad_output, grad_features, grad_targets))
        kernel.launcher.least_squares_backward(arguments, torch.get_num_threads(), *addresses)

    def compute_loss(self, predictions: Tensor, loss: ShootingLoss) -> tuple[Tensor, Tensor]:
        shape, (data, fit, gap, term) = predictions.shape, loss
        rows = predictions.numel() // shape[-1]
        if data.numel() != predictions.numel() or fit.numel() != rows or gap.numel() != rows:
            data, fit, gap = data.expand(shape), fit.expand(*shape[:-1], 1), gap.expand(*shape[:-1], 1)
        value, grad_predictions = predictions.new_empty(()), torch.empty_like(predictions)
        tensors = predictions, make_dense(data), make_dense(fit), make_dense(gap), value, grad_predictions
        addresses = tuple(map(Tensor.data_ptr, tensors))
        self.kernel.launcher.compute_loss(predictions.dtype is torch.float64, rows, shape[-1], term, addresses)
        return value, grad_predictions


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _get_rows(tensor: Tensor | None, batch: int) -> tuple[int, int]:
    return _ABSENT if tensor is None else (tensor.data_ptr(), tensor.numel() // batch)


@lru_cache(maxsize=256)
def convert_descriptions(
    module: Any, architecture_key: str, tableau_key: str, control: StepControl | None
) -> tuple[Any, ...]:
    architecture, tableau = Architecture.from_key(architecture_key), Tableau.from_key(tableau_key)
    activation = list(ACTIVATIONS).index(architecture.activation)
    return (
        module.Architecture(architecture.layers, architecture.n_parameters, activation, architecture.features),
        module.Tableau(tableau.a, tableau.b, tableau.c, tableau.error),
        module.StepControl(*(control or StepControl(0, 0, 0)), -1 / max(tableau.order, 1)),
    )


@lru_cache(maxsize=64)
def _get_jacobian(physics_key: str) -> SparseJacobian | str:
    """The physics' values and Jacobian, or the reason why there is none."""
    try:
        return build_jacobian(Expression.from_key(physics_key), include_values=True)
    except ValueError as error:
        return f"the Jacobian of the physics is too large for the C++ kernels: {error}"


@lru_cache(maxsize=64)
def convert_physics(module: Any, physics_key: str) -> Any:
    def convert(expression: Expression) -> Any:
        opcodes = {operation: opcode for opcode, operation in enumerate(OPERATIONS)}
        nodes = [(opcodes[operation], operands, constant) for operation, operands, constant in expression.nodes]
        return module.Expression(expression.n_inputs, nodes, expression.outputs)

    jacobian: Any = _get_jacobian(physics_key)
    return module.Physics(convert(Expression.from_key(physics_key)), convert(jacobian.expression), jacobian.entries)


@cache
def _convert_needs(module: ModuleType, needs_input_grad: NeedsInputGrad) -> Any:
    return module.NeedsInputGrad(**needs_input_grad._asdict())


def describe_operand(tensor: Tensor, size: int, keep_alive: list[Tensor]) -> tuple[int, int]:
    """The address, and the stride between samples of `size` entries."""
    if not tensor.is_contiguous() or tensor.is_neg():
        if tensor.ndim == 2 and tensor.stride(1) == 1 and tensor.shape[1] == size and not tensor.is_neg():
            return tensor.data_ptr(), tensor.stride(0)
        tensor = make_dense(tensor)
        keep_alive.append(tensor)
    return tensor.data_ptr(), 0 if tensor.numel() == size else size


def build_problem(module: Any, call: Integration | Sensitivity, batch: int) -> tuple[Any, list[Tensor]]:
    """The kernels' view of a call, and the copies that must outlive it."""
    (architecture, weight), problem, (x, dt, start, controls, coefficients), _ = call
    weight = make_dense(weight)
    keep_alive = [weight]
    k, d, steps = weight.shape[0], x.shape[-1], problem.steps
    m = 0 if controls is None else controls.shape[-1]
    q = 0 if coefficients is None else coefficients.shape[-2]
    native_architecture, native_tableau, native_control = convert_descriptions(
        module, architecture.key, problem.tableau.key, problem.control
    )
    native_problem = module.Problem(
        native_architecture,
        native_tableau,
        native_control,
        None if problem.physics is None else convert_physics(module, problem.physics.key),
        mix=MIX_CODES[problem.mix],
        is_double=weight.dtype is torch.float64,
        n_nets=k,
        batch=batch,
        steps=steps,
        state_dim=d,
        control_dim=m,
        coefficient_rows=q,
        weight=weight.data_ptr(),
        x=describe_operand(x, d, keep_alive),
        dt=_ABSENT if dt is None else describe_operand(dt, steps, keep_alive),
        start=_ABSENT if start is None else describe_operand(start, steps, keep_alive),
        controls=_ABSENT if controls is None else describe_operand(controls, steps * m, keep_alive),
        coefficients=_ABSENT if coefficients is None else describe_operand(coefficients, q * k, keep_alive),
    )
    return native_problem, keep_alive


@cache
def _warm_allocator() -> None:
    """Spares a training loop the page faults of fresh tapes in each step.

    glibc returns free memory to the system once it has twice the largest block freed so far. This frees a large one.
    """
    torch.empty(ACTIVATION_BUDGET, dtype=torch.uint8, device="cpu")


def _describe_regression(regression: Regression) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
    features, targets = make_dense(regression.features), make_dense(regression.targets)
    weights = make_dense(regression.weights)
    *batch, points, dims, k = features.shape
    sizes = (features.dtype is torch.float64, prod(batch), points, dims, k, regression.per_dim)
    return (*sizes, features.data_ptr(), targets.data_ptr(), get_address(weights)), (features, targets, weights)
