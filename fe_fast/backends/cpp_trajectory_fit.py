"""Euler increments and their least-squares fit as one C++ call, for fits that take only microseconds."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from ..core.operands import NO_GRADIENTS, Operands, make_dense
from ..core.problem import RIDGE_GROWTH, RIDGE_RETRIES, SINGULAR_TOLERANCE, Integration, Problem, VectorField
from ..core.tableaus import EULER
from .cpp import build_problem
from .selection import CPP, allows_cpp_shortcut
from .transform_support import PLAIN_TYPES

# Of the features and of a Gram matrix. Larger fits gain nothing here, and the separate ops check them against memory.
MAX_ELEMENT_COUNT = 2**20


def fit_trajectories(field: VectorField, states: Tensor, dt: Any, ridge: float) -> Tensor | None:
    """Each dimension's coefficients `[..., d, k]`, from `states` `[..., T, d]` and `dt` `[..., T - 1]`.

    Returns None for a call that needs the separate ops: to broadcast, cast, differentiate or report an error.
    """
    architecture, weight = field
    if not allows_cpp_shortcut() or CPP.get_unsupported_reason(weight, None):
        return None
    is_grad_enabled = torch.is_grad_enabled()
    for tensor in weight, states, dt:
        if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if not tensor.is_cpu or tensor.dtype is not weight.dtype or (is_grad_enabled and tensor.requires_grad):
            return None
    *batch, time_count, d = states.shape
    sample_shape = (*batch, time_count - 1)
    if dt.shape != sample_shape or not architecture.n_inputs == architecture.n_outputs == d or weight.ndim != 2:
        return None
    k, parameter_count = weight.shape
    sample_count = prod(sample_shape)
    if parameter_count != architecture.n_parameters or not 0 < sample_count * d * k <= MAX_ELEMENT_COUNT:
        return None
    if k * k > MAX_ELEMENT_COUNT:
        return None

    states = make_dense(states)
    call = Integration(field, Problem(EULER, "none", sample_shape), Operands(states, dt), NO_GRADIENTS)
    native_problem, _keep_alive = build_problem(CPP.kernel.launcher, call, sample_count)
    coefficients = weight.new_empty(*batch, d, k)
    policy = ridge, RIDGE_GROWTH, RIDGE_RETRIES, SINGULAR_TOLERANCE
    native_problem.fit_trajectories(
        torch.get_num_threads(), states.data_ptr(), time_count - 1, *policy, coefficients.data_ptr()
    )
    return coefficients
