"""The `triton` backend. Triton and the kernels are imported on first use."""

import importlib.util
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from fe_fast.kernels.candidates import (
    MAX_SOLVED_NETS,
    Candidate,
    get_physics_limit_reason,
    get_size_limit_reason,
    list_candidates,
)

from ..core.operands import NO_GRADIENTS, Gradients
from ..core.physics_structure import split_parameters
from ..core.problem import Integration, Problem, Regression, Sensitivity, ShootingLoss, VectorField, get_input_and_field
from ..core.signatures import HasSeed, IntegrationSignature, RegressionSignature, Signature, get_bucket
from .gpu_rounds import integrate_tangents_per_round
from .interface import CompiledBackend, Kernel
from .pure_torch import compute_loss
from .tuner import Tuner

# Given a signature, the device and `allows_torch`: the candidate that serves it, or the reason why none does.
Selector = Callable[[Signature, torch.device, bool], Candidate | str]


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def get_signature(call: Integration | Sensitivity | Regression) -> Signature:
    if isinstance(call, Regression):
        *batch, points, dims, k = call.features.shape
        systems, rows = (prod(batch) * dims, points) if call.per_dim else (prod(batch), points * dims)
        return RegressionSignature(k, call.weights is not None, get_bucket(systems), get_bucket(rows))
    (architecture, weight), problem, (_, dt, start, controls, coefficients), _ = call
    if isinstance(call, Sensitivity):
        has_seed = HasSeed(*(seed is not None for seed in call.seeds))
        needs_input_grad, tangent_count = NO_GRADIENTS, call.seeds.get_tangent_count()
    else:
        has_seed, needs_input_grad, tangent_count = HasSeed(), call.needs_input_grad, 1
    return IntegrationSignature(
        architecture.key,
        problem.tableau.key,
        problem.mix,
        weight.shape[0],
        dt is not None,
        int(start is not None),
        0 if controls is None else controls.shape[-1],
        0 if coefficients is None else coefficients.shape[-2],
        needs_input_grad,
        get_bucket(prod(problem.batch) * tangent_count),
        _allows_tf32(),
        has_seed,
        None if problem.physics is None else split_parameters(problem.physics)[0].key,
    )


def build_kernel(signature: Signature, candidate: Any, device: torch.device) -> Kernel:
    """Nothing is compiled until the first launch."""
    from fe_fast.kernels.integrate import Integrator
    from fe_fast.kernels.least_squares import Solver

    if isinstance(signature, RegressionSignature):
        return Kernel(candidate.name, Solver(signature, candidate, device))
    if candidate.per_round:
        signature = signature.get_round_signature()
    return Kernel(candidate.name, Integrator(signature, candidate, device), candidate.per_round)


def _select_for_interpreter(signature: Signature, device: torch.device, allows_torch: bool) -> Candidate:
    """The interpreter runs one program at a time, so its programs cannot wait for each other."""
    tiers = list_candidates(signature, multiprocessor_count=1)
    candidates: list[Any] = [candidate for tier in tiers for candidate in tier]
    if isinstance(signature, IntegrationSignature) and signature.mix != "none" and signature.n_nets > 1:
        candidates = [candidate for candidate in candidates if candidate.layout == "register" or candidate.per_round]
    return candidates[0]


class TritonBackend(CompiledBackend):
    name = "triton"

    def __init__(self) -> None:
        self.is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        is_installed = importlib.util.find_spec("triton") is not None
        self.unavailable_reason = None if is_installed else "Triton is not installed (it is published for Linux only)"
        self._selector: Selector = _select_for_interpreter if self.is_interpreted else Tuner().select_candidate
        self._kernels: dict[tuple[Any, ...], Kernel | str] = {}

    @contextmanager
    def override_selector(self, selector: Selector) -> Iterator[None]:
        """For all threads. This bypasses the check on the card, so it is for that check itself and for tests."""
        previous = self._selector, self._kernels
        self._selector, self._kernels = selector, {}
        try:
            yield
        finally:
            self._selector, self._kernels = previous

    def get_selection_state(self) -> Hashable:
        """What `select_kernel` depends on, apart from the call. CPU-only programs skip reading the TF32 setting."""
        return self._selector, bool(self._kernels) and _allows_tf32()

    def get_status(self) -> str:
        if self.unavailable_reason:
            return self.unavailable_reason
        if torch.cuda.is_available():
            return _get_card_reason(torch.device("cuda")) or f"available on {torch.cuda.get_device_name()}"
        return "available in the interpreter only" if self.is_interpreted else "torch sees no CUDA device"

    def get_unsupported_reason(self, like: Tensor, field: VectorField | None) -> str | None:
        if not (like.is_cuda or (self.is_interpreted and like.is_cpu)):
            return (
                f"the kernels run on CUDA devices (or under TRITON_INTERPRET=1), and the tensors are on {like.device}"
            )
        if like.dtype is not torch.float32:
            return f"the Triton kernels take float32, and the tensors are {like.dtype}"
        if field is None and like.shape[-1] > MAX_SOLVED_NETS:
            return f"the Triton kernels solve for up to {MAX_SOLVED_NETS} coefficients, and there are {like.shape[-1]}"
        size_reason = None if field is None else get_size_limit_reason(field.architecture)
        return size_reason or (_get_card_reason(like.device) if like.is_cuda else None) or self.unavailable_reason

    def get_missing_feature_reason(self, field: VectorField, problem: Problem) -> str | None:
        return None if problem.physics is None else get_physics_limit_reason(problem.physics)

    def select_kernel(self, call: Integration | Sensitivity | Regression, allows_torch: bool) -> Kernel | str:
        like, field = get_input_and_field(call)
        signature, device = get_signature(call), like.device
        key = (signature, device, like.dtype, allows_torch)
        kernel = self._kernels.get(key)
        if kernel is None:
            candidate = self.get_unsupported_reason(like, field) or self._selector(signature, device, allows_torch)
            kernel = candidate if isinstance(candidate, str) else build_kernel(signature, candidate, device)
            self._kernels[key] = kernel
        return kernel

    select_tangent_kernel = select_kernel

    def integrate_tangents(self, kernel: Kernel, call: Sensitivity) -> tuple[Tensor, Tensor]:
        run_kernel = partial(kernel.launcher.run_tangents, call.field.weight)
        if kernel.per_round:
            return integrate_tangents_per_round(run_kernel, call)
        return run_kernel(call.problem, call.operands, call.seeds)

    def integrate(self, kernel: Kernel, call: Integration) -> tuple[Tensor, Tensor | None]:
        return kernel.launcher.run_forward(call.field.weight, call.problem, call.operands, any(call.needs_input_grad))

    def integrate_backward(
        self, kernel: Kernel, call: Integration, states: Tensor | None, tape: Tensor | None, grad_output: Tensor
    ) -> Gradients:
        return kernel.launcher.run_backward(call.field.weight, call.problem, call.operands, states, tape, grad_output)

    def least_squares(
        self,
        kernel: Kernel,
        regression: Regression,
        ridge: float,
        coefficients: Tensor,
        factors: Tensor | None,
        grams: Tensor | None,
    ) -> None:
        kernel.launcher.run_forward(regression, ridge, coefficients, factors, grams)

    def least_squares_backward(
        self,
        kernel: Kernel,
        regression: Regression,
        factors: Tensor,
        grad_output: Tensor,
        grad_features: Tensor | None,
        grad_targets: Tensor | None,
    ) -> None:
        kernel.launcher.run_backward(regression, factors, grad_output, grad_features, grad_targets)

    def compute_loss(self, predictions: Tensor, loss: ShootingLoss) -> tuple[Tensor, Tensor]:
        return compute_loss(predictions, loss)


def _get_card_reason(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return "the Triton kernels need an NVIDIA card of compute capability 8.0 or later"
    return None
