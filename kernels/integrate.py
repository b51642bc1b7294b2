"""Allocates the buffers of an integration, and launches its kernels."""

from functools import cache, cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fe_fast.core.operands import Gradients, Operands, Seeds, make_dense
from fe_fast.core.physics_structure import split_parameters
from fe_fast.core.problem import Problem, StepControl
from fe_fast.core.signatures import IntegrationSignature

from .backward import integrate_backward_kernel
from .candidates import IntegrationCandidate
from .config import KernelConfig
from .forward import integrate_kernel
from .launch import IS_INTERPRETED, Launcher
from .seeds import SeedSizes
from .streamed import SLOTS_PER_LAYER

# The forward pass keeps its tape if that takes at most this fraction of the card's memory.
TAPE_BUDGET_FRACTION, INTERPRETER_TAPE_BUDGET = 1 / 32, 2**25
# The backward pass of an adaptive solve records as many attempts as fit in this many bytes.
HISTORY_BUDGET = 2**27

_CONTROL_TYPES = StepControl(*["fp32"] * len(StepControl._fields))._replace(max_steps="i32")  # type: ignore[arg-type]


class Integrator:
    """The forward and backward kernel of one candidate, for all calls of one signature."""

    def __init__(self, signature: IntegrationSignature, candidate: IntegrationCandidate, device: torch.device) -> None:
        self.device, self.needs_input_grad = device, signature.needs_input_grad
        self.has_seed = signature.has_seed
        self.config = config = KernelConfig(signature, candidate)
        self.is_streamed = candidate.layout == "streamed"
        self.programs_per_group = 1 if config.nets_in_rows else config.n_nets
        self.samples_per_tile = 1 if config.nets_in_rows else config.block_m
        self.coefficient_count = signature.coefficient_rows * config.n_nets

        def get_type(is_present: object, name: Any = "*fp32") -> Any:
            return name if is_present else None

        present = True, signature.has_dt, signature.time_dim, signature.control_dim, signature.coefficient_rows
        types = {
            "operands": Operands(*map(get_type, present)),
            "strides": Operands(*[get_type(True, "i64")] * len(present)),
            "physics_parameters": get_type(config.has_physics),
            "seeds": get_type(config.has_tangents, Seeds(*map(get_type, self.has_seed))),
            "seed_sizes": get_type(config.has_tangents, SeedSizes(*["i64"] * len(SeedSizes._fields))),
            "tangents": get_type(config.has_tangents),
            "control": _CONTROL_TYPES if config.is_adaptive else None,
            "states": get_type(config.is_adaptive),
            "history": get_type(config.is_adaptive),
            "tape": get_type(any(self.needs_input_grad)),
            "exchange": get_type(config.uses_exchange, "*i64"),
            "workspace": get_type(self.is_streamed),
        }
        types |= {f"grad_{name}": get_type(needed) for name, needed in self.needs_input_grad._asdict().items()}
        options = device, types, {"C": config.to_constexpr()}, candidate.num_warps, config.uses_exchange
        self.launch_forward = Launcher(integrate_kernel, *options)
        self.launch_backward = Launcher(integrate_backward_kernel, *options)
        self.launchers = [self.launch_forward, self.launch_backward][: 1 + any(self.needs_input_grad)]

    @cached_property
    def tape_budget(self) -> int:
        if IS_INTERPRETED:
            return INTERPRETER_TAPE_BUDGET
        return int(TAPE_BUDGET_FRACTION * torch.cuda.get_device_properties(self.device).total_memory)

    def run_forward(
        self, weight: Tensor, problem: Problem, operands: Operands, keeps_tape: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The result and, if `keeps_tape` is set and it fits the budget, the tape."""
        tape = None
        if keeps_tape:
            tape_size = prod(problem.batch) * self._get_tape_size(problem)
            if 4 * tape_size <= self.tape_budget:
                tape = weight.new_empty(tape_size)
        return self._launch_forward(weight, problem, operands, tape)[0], tape

    def run_tangents(self, weight: Tensor, problem: Problem, operands: Operands, seeds: Seeds) -> tuple[Tensor, Tensor]:
        """The result and its tangents."""
        return self._launch_forward(weight, problem, operands, None, *self._flatten_seeds(seeds, problem))

    def run_backward(
        self,
        weight: Tensor,
        problem: Problem,
        operands: Operands,
        states: Tensor | None,
        tape: Tensor | None,
        grad_output: Tensor,
    ) -> Gradients:
        """Without a tape, the forward pass runs again, on as many samples at a time as fit the budget."""
        if tape is not None:
            return self._launch_backward(weight, problem, operands, states, tape, grad_output)
        batch, tape_size = prod(problem.batch), self._get_tape_size(problem)
        chunk_size = max(self.tape_budget // (4 * tape_size), 1)
        operands, strides = self._flatten_operands(operands, problem.steps)
        chunks = []
        for first in range(0, batch, chunk_size):
            samples = slice(first, min(first + chunk_size, batch))
            chunk_problem = problem._replace(batch=(samples.stop - first,))
            pairs: Any = zip(operands, strides, strict=True)
            chunk = Operands(*(tensor.view(batch, -1)[samples] if stride else tensor for tensor, stride in pairs))
            tape = weight.new_empty(chunk_problem.batch[0] * tape_size)
            states = self._launch_forward(weight, chunk_problem, chunk, tape)[0]
            chunk_grad_output = grad_output.reshape(batch, -1)[samples]
            chunks.append(self._launch_backward(weight, chunk_problem, chunk, states, tape, chunk_grad_output))
        return _join_chunks(chunks, problem.batch)

    def _get_tape_size(self, problem: Problem) -> int:
        """For one sample."""
        config = self.config
        if config.is_adaptive:
            return problem.steps
        return problem.steps * config.forward_stages * config.n_inputs * (1 if config.mix == "field" else config.n_nets)

    def _flatten_operands(self, operands: Operands, steps: int) -> tuple[Operands, Operands]:
        """Contiguous operands, and their strides between samples."""
        config = self.config
        sizes = config.state_dim, steps, steps, steps * config.control_dim, self.coefficient_count
        tensors: list[Any] = []
        strides: list[Any] = []
        for tensor, size in zip(operands, sizes):  # noqa: B905 (the keyword costs as much as the loop)
            if tensor is None or size == 0:
                tensors.append(None)
                strides.append(0)
            else:
                tensors.append(make_dense(tensor))
                strides.append(0 if tensor.numel() == size else size)
        return Operands._make(tensors), Operands._make(strides)

    def _flatten_seeds(self, seeds: Seeds, problem: Problem) -> tuple[Seeds, SeedSizes]:
        """Contiguous seeds, and their strides."""
        config, tangent_count = self.config, seeds.get_tangent_count()
        control_rows = 1 if seeds.controls is None or problem.mix == "none" else seeds.controls.shape[-3]
        sizes = config.state_dim, control_rows * config.control_dim, self.coefficient_count
        tensors = [make_dense(seed) if is_read else None for seed, is_read in zip(seeds, self.has_seed, strict=True)]
        strides = [_get_stride(tensor, size * tangent_count) for tensor, size in zip(tensors, sizes, strict=True)]
        control_step = config.control_dim * tangent_count if control_rows > 1 else 0
        return Seeds._make(tensors), SeedSizes._make((tangent_count, *strides, control_step))

    def _get_physics_parameters(self, problem: Problem) -> Tensor | None:
        return None if problem.physics is None else _copy_to_device(split_parameters(problem.physics)[1], self.device)

    def _count_groups(self, launcher: Launcher, batch: int) -> int:
        resident_groups = launcher.capacity // self.programs_per_group
        if resident_groups == 0 and launcher.is_cooperative and not IS_INTERPRETED:
            raise OutOfResources(self.programs_per_group, launcher.capacity, "resident programs")
        return min(-(-batch // self.samples_per_tile), max(resident_groups, 1))

    def _allocate_exchange(self, like: Tensor, groups: int) -> Tensor | None:
        config = self.config
        return like.new_zeros(groups * config.exchange.size, dtype=torch.int64) if config.uses_exchange else None

    def _allocate_workspace(self, like: Tensor, groups: int) -> Tensor | None:
        if not self.is_streamed:
            return None
        config = self.config
        slot_count = groups * config.n_nets * SLOTS_PER_LAYER.value * (config.depth + 1)
        return like.new_empty(slot_count * config.block_m * config.workspace_width)

    def _launch_forward(
        self,
        weight: Tensor,
        problem: Problem,
        operands: Operands,
        tape: Tensor | None,
        seeds: Seeds | None = None,
        seed_sizes: SeedSizes | None = None,
    ) -> tuple[Tensor, Any]:
        """The result, and its tangents or None."""
        config, batch = self.config, prod(problem.batch)
        result = weight.new_empty(*problem.get_result_shape(config.n_outputs, config.n_nets))
        tangents = None
        if seed_sizes is not None:
            tangents = weight.new_empty(*result.shape, seed_sizes.tangent_count)
            batch *= seed_sizes.tangent_count
        groups = self._count_groups(self.launch_forward, batch)
        operands, strides = self._flatten_operands(operands, problem.steps)
        self.launch_forward(
            self.programs_per_group,
            groups,
            weight=make_dense(weight),
            operands=operands,
            strides=strides,
            physics_parameters=self._get_physics_parameters(problem),
            seeds=seeds,
            seed_sizes=seed_sizes,
            control=_limit_max_steps(problem.control),
            result=result,
            tangents=tangents,
            tape=result if tape is None and len(self.launchers) > 1 else tape,  # an address that is never written
            exchange=self._allocate_exchange(weight, groups),
            workspace=self._allocate_workspace(weight, groups),
            batch=batch,
            steps=problem.steps,
            save_every=problem.save_every,
            taped_samples=0 if tape is None else batch,
        )
        return result, tangents

    def _launch_backward(
        self,
        weight: Tensor,
        problem: Problem,
        operands: Operands,
        states: Tensor | None,
        tape: Tensor,
        grad_output: Tensor,
    ) -> Gradients:
        config, needs, batch = self.config, self.needs_input_grad, prod(problem.batch)
        groups = self._count_groups(self.launch_backward, batch)
        operands, strides = self._flatten_operands(operands, problem.steps)
        is_rollout = config.mix != "none"
        net_axis, step_axis = ((), (problem.steps,)) if is_rollout else ((config.n_nets,), ())
        grad_weight = grad_x = grad_controls = grad_coefficients = history = None
        if needs.weight:
            grad_weight = (weight.new_zeros if self.is_streamed else weight.new_empty)((groups, *weight.shape))
        if needs.x:
            grad_x = weight.new_empty((*net_axis, *problem.batch, config.state_dim))
        if needs.controls:
            grad_controls = weight.new_empty((config.n_nets, *problem.batch, *step_axis, config.control_dim))
        if needs.coefficients:
            grad_coefficients = weight.new_empty((*problem.batch, config.n_outputs, config.n_nets))
        history_capacity = 0
        if problem.control is not None:
            rows = groups * self.programs_per_group * (config.forward_stages + 1) * config.block_m
            history_capacity = min(max(HISTORY_BUDGET // (4 * rows * config.n_inputs), 2), problem.control.max_steps)
            history = weight.new_empty(history_capacity * rows * config.n_inputs)
        self.launch_backward(
            self.programs_per_group,
            groups,
            weight=make_dense(weight),
            operands=operands,
            strides=strides,
            physics_parameters=self._get_physics_parameters(problem),
            control=_limit_max_steps(problem.control),
            states=make_dense(states) if config.is_adaptive and states is not None else None,
            tape=tape,
            grad_output=make_dense(grad_output),
            grad_weight=grad_weight,
            grad_x=grad_x,
            grad_controls=grad_controls,
            grad_coefficients=grad_coefficients,
            exchange=self._allocate_exchange(weight, groups),
            workspace=self._allocate_workspace(weight, groups),
            history=history,
            batch=batch,
            steps=problem.steps,
            history_capacity=history_capacity,
        )
        if grad_coefficients is not None and config.coefficient_row_stride == 0:
            grad_coefficients = grad_coefficients.sum(-2, keepdim=True)
        return Gradients(
            weight=_sum_shares(grad_weight),
            x=grad_x if is_rollout else _sum_shares(grad_x),
            controls=_sum_shares(grad_controls),
            coefficients=grad_coefficients,
        )


@cache  # never evicts, since a CUDA graph may hold the address
def _copy_to_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu").to(device, torch.float32)


def _get_stride(tensor: Tensor | None, sample_size: int) -> int:
    """Between samples, which is 0 if they share the tensor."""
    return 0 if tensor is None or tensor.numel() == sample_size else sample_size


def _limit_max_steps(control: StepControl | None) -> StepControl | None:
    """The kernels count attempts in 32 bits."""
    return control._replace(max_steps=2**31 - 1) if control is not None and control.max_steps >= 2**31 else control


def _sum_shares(shares: Tensor | None) -> Tensor | None:
    if shares is None:
        return None
    return shares.sum(0) if shares.shape[0] > 1 else shares.squeeze(0)


def _join_chunks(chunks: list[Gradients], batch: tuple[int, ...]) -> Gradients:
    gradients: dict[str, Any] = dict.fromkeys(Gradients._fields)
    for name, parts in zip(Gradients._fields, zip(*chunks, strict=True), strict=True):
        if parts[0] is None:
            continue
        if name == "weight":
            gradients[name] = sum(parts[1:], parts[0])
        else:
            gradients[name] = torch.cat(parts).view(*batch, *parts[0].shape[1:])
    return Gradients(**gradients)
