"""Batched ridge regression in float64, and its implicit backward pass.

A system is one entry of the batch or, with `per_dim`, one dimension of it. Its rows are its equations. The grid is
(systems, slices), and each slice takes every `slices`-th block of rows. A system's Gram matrix and moments, or its
factor and solution, are stored as `[K + 1, K]`.
"""

from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fe_fast.core import problem
from fe_fast.core.operands import make_dense
from fe_fast.core.problem import Regression
from fe_fast.core.signatures import RegressionSignature

from .candidates import MIN_DOT_SIZE, RegressionCandidate
from .cholesky import EPSILON, factorise_gram, get_diagonal, solve_factored
from .launch import Launcher

RIDGE_RETRIES, RIDGE_GROWTH = tl.constexpr(problem.RIDGE_RETRIES), tl.constexpr(problem.RIDGE_GROWTH)
SINGULAR_TOLERANCE = tl.constexpr(problem.SINGULAR_TOLERANCE)
TARGET_PROGRAM_COUNT = 512  # a few for each multiprocessor of a large card
MAX_SLICES = 32  # one program adds up their sums


class Rows(NamedTuple):
    """The equations of all systems."""

    features: Any
    targets: Any
    weights: Any  # or None
    row_count: Any  # of one system
    dims: Any
    q: Any  # systems for each entry of the batch


@triton.jit
def _load_rows(rows: Rows, first: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """G, y, the weights, the rows' offsets and their mask. A row of weight 0 is read as zeros."""
    system = tl.program_id(0).to(tl.int64)
    indices, columns = first + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)[None, :]
    offsets, mask = (system // rows.q * rows.row_count + indices) * rows.q + system % rows.q, indices < rows.row_count
    weights = mask.to(tl.float64)
    if rows.weights is not None:
        weights = tl.load(rows.weights + offsets // rows.dims, mask, 0.0).to(tl.float64)
        weights = tl.where(weights < 0, float("nan"), weights)
    is_used = weights != 0
    features = tl.load(rows.features + offsets[:, None] * K + columns, is_used[:, None] & (columns < K), 0.0)
    targets = tl.load(rows.targets + offsets, is_used, 0.0)
    return features.to(tl.float64), targets.to(tl.float64), weights, offsets, mask


@triton.jit
def _get_offsets(K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tuple:
    """Offsets and masks of the matrix and of the vector in `[K + 1, K]`."""
    columns = tl.arange(0, BLOCK_K)
    matrix_mask = (columns[:, None] < K) & (columns[None, :] < K)
    return columns[:, None] * K + columns[None, :], matrix_mask, K * K + columns, columns < K


@triton.jit
def _accumulate_gram(rows: Rows, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    gram, moments = tl.zeros((BLOCK_K, BLOCK_K), tl.float64), tl.zeros((BLOCK_K,), tl.float64)
    for first in range(tl.program_id(1).to(tl.int64) * BLOCK_M, rows.row_count, tl.num_programs(1) * BLOCK_M):
        features, targets, weights, _offsets, _mask = _load_rows(rows, first, K, BLOCK_K, BLOCK_M)
        weighted = features * weights[:, None]
        gram += tl.dot(tl.trans(weighted), features, input_precision="ieee", out_dtype=tl.float64)
        moments += tl.sum(weighted * targets[:, None], 0)
    return gram, moments


@triton.jit
def gram_kernel(rows: Rows, sums: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr) -> None:
    gram, moments = _accumulate_gram(rows, K, BLOCK_K, BLOCK_M)
    matrix, matrix_mask, vector, vector_mask = _get_offsets(K, BLOCK_K)
    sums += (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * ((K + 1) * K)
    tl.store(sums + matrix, gram, matrix_mask)
    tl.store(sums + vector, moments, vector_mask)


@triton.jit
def solve_kernel(
    rows: Rows,
    sums: tl.tensor,  # from `gram_kernel`, or None if this kernel reads the rows itself
    coefficients: tl.tensor,
    factors: tl.tensor,
    grams: tl.tensor,
    ridge: tl.float64,
    slices: tl.int32,
    stores_factors: tl.int32,
    stores_grams: tl.int32,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    system = tl.program_id(0).to(tl.int64)
    matrix, matrix_mask, vector, vector_mask = _get_offsets(K, BLOCK_K)
    factor, moments = tl.zeros((BLOCK_K, BLOCK_K), tl.float64), tl.zeros((BLOCK_K,), tl.float64)
    attempted_ridge = tl.full((), ridge, tl.float64)
    retries_left = tl.where(ridge > 0, RIDGE_RETRIES, 0)
    growth = tl.full((), 1.0, tl.float64)
    # With ridge 0, a first pass only tests whether the matrix stays positive definite with its diagonal reduced.
    is_test = attempted_ridge == 0
    is_positive, is_done = system < 0, system < 0
    while ~is_done:
        # Each pass computes the Gram matrix again, since a second copy would not fit in registers.
        if sums is None:
            gram, moments = _accumulate_gram(rows, K, BLOCK_K, BLOCK_M)
        else:
            gram, moments = tl.zeros_like(factor), tl.zeros_like(moments)
            for index in range(system * slices, (system + 1) * slices):
                gram += tl.load(sums + index * ((K + 1) * K) + matrix, matrix_mask, 0.0)
                moments += tl.load(sums + index * ((K + 1) * K) + vector, vector_mask, 0.0)
        if stores_grams != 0:
            tl.store(grams + system * (K * K) + matrix, gram.to(tl.float32), matrix_mask)
        diagonal = get_diagonal(gram)
        ridges = attempted_ridge - diagonal * tl.where(is_test, SINGULAR_TOLERANCE * K * EPSILON, 0.0)
        factor, is_positive = factorise_gram(gram, ridges, K)
        is_done = tl.where(is_test, ~is_positive, is_positive | (retries_left <= 0))
        raised_ridge = EPSILON * K * growth * tl.max(diagonal)
        attempted_ridge = tl.where(is_test, 0.0, tl.maximum(raised_ridge, attempted_ridge))
        is_test = system < 0
        growth *= RIDGE_GROWTH
        retries_left -= 1
    factor = tl.where(is_positive, factor, float("nan"))
    solution = solve_factored(factor, moments, K)
    tl.store(coefficients + system * K + tl.arange(0, BLOCK_K), solution.to(tl.float32), vector_mask)
    if stores_factors != 0:
        tl.store(factors + system * ((K + 1) * K) + matrix, factor, matrix_mask)
        tl.store(factors + system * ((K + 1) * K) + vector, solution, vector_mask)


# With v = (G'WG + ridge I)^-1 grad_output:  grad(y) = W G v,  grad(G) = W (y - G c) v' - W G v c'
@triton.jit
def least_squares_backward_kernel(
    rows: Rows,
    factors: tl.tensor,
    grad_output: tl.tensor,
    grad_features: tl.tensor,
    grad_targets: tl.tensor,
    stores_grad_features: tl.int32,
    stores_grad_targets: tl.int32,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    system, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    matrix, matrix_mask, vector, vector_mask = _get_offsets(K, BLOCK_K)
    factors += system * ((K + 1) * K)
    grad_solution = tl.load(grad_output + system * K + columns, vector_mask, 0.0).to(tl.float64)
    adjoint = solve_factored(tl.load(factors + matrix, matrix_mask, 0.0), grad_solution, K)[None, :]
    solution = tl.load(factors + vector, vector_mask, 0.0)[None, :]
    for first in range(tl.program_id(1).to(tl.int64) * BLOCK_M, rows.row_count, tl.num_programs(1) * BLOCK_M):
        features, targets, weights, offsets, mask = _load_rows(rows, first, K, BLOCK_K, BLOCK_M)
        grad_target = weights * tl.sum(features * adjoint, 1)
        if stores_grad_targets != 0:
            tl.store(grad_targets + offsets, grad_target.to(tl.float32), mask)
        if stores_grad_features != 0:
            residuals = weights * (targets - tl.sum(features * solution, 1))
            gradient = (residuals[:, None] * adjoint - grad_target[:, None] * solution).to(tl.float32)
            pointers = grad_features + offsets[:, None] * K + columns[None, :]
            tl.store(pointers, gradient, mask[:, None] & vector_mask[None, :])


class Solver:
    """The kernels of one candidate, for all calls of one signature. An output that is not needed gets the address
    of another tensor, and a flag keeps the kernel from writing it."""

    def __init__(self, signature: RegressionSignature, candidate: RegressionCandidate, device: torch.device) -> None:
        self.k, self.block_m, self.is_sliced = signature.n_nets, candidate.block_m, candidate.is_sliced
        types = {
            "rows": Rows("*fp32", "*fp32", "*fp32" if signature.has_weights else None, "i64", "i64", "i64"),
            "sums": "*fp64" if self.is_sliced else None,
            "factors": "*fp64",
        }
        block_k = max(MIN_DOT_SIZE, triton.next_power_of_2(self.k))
        options = device, types, {"K": self.k, "BLOCK_K": block_k, "BLOCK_M": self.block_m}, candidate.num_warps
        self.launch_gram = Launcher(gram_kernel, *options)
        self.launch_solve = Launcher(solve_kernel, *options)
        self.launch_backward = Launcher(least_squares_backward_kernel, *options)
        self.launchers = [self.launch_solve, self.launch_backward, self.launch_gram][: 2 + self.is_sliced]

    def _describe_rows(self, regression: Regression) -> tuple[Rows, int]:
        """The rows, and the number of systems."""
        features, targets, weights, per_dim = regression
        *batch, points, dims, _ = features.shape
        q = dims if per_dim else 1
        return Rows(make_dense(features), make_dense(targets), make_dense(weights), points * dims // q, dims, q), prod(
            batch
        ) * q

    def _count_slices(self, rows: Rows, system_count: int) -> int:
        return min(-(-TARGET_PROGRAM_COUNT // system_count), -(-rows.row_count // self.block_m))

    def run_forward(
        self, regression: Regression, ridge: float, coefficients: Tensor, factors: Tensor | None, grams: Tensor | None
    ) -> None:
        rows, system_count = self._describe_rows(regression)
        sums, slices = None, 1
        if self.is_sliced:
            slices = min(self._count_slices(rows, system_count), MAX_SLICES)
            sums = coefficients.new_empty((system_count, slices, self.k + 1, self.k), dtype=torch.float64)
            self.launch_gram(system_count, slices, rows=rows, sums=sums)
        self.launch_solve(
            system_count,
            1,
            rows=rows,
            sums=sums,
            coefficients=coefficients,
            factors=coefficients if factors is None else factors,
            grams=coefficients if grams is None else grams,
            ridge=ridge,
            slices=slices,
            stores_factors=int(factors is not None),
            stores_grams=int(grams is not None),
        )

    def run_backward(
        self,
        regression: Regression,
        factors: Tensor,
        grad_output: Tensor,
        grad_features: Tensor | None,
        grad_targets: Tensor | None,
    ) -> None:
        rows, system_count = self._describe_rows(regression)
        self.launch_backward(
            system_count,
            self._count_slices(rows, system_count),
            rows=rows,
            factors=make_dense(factors),
            grad_output=make_dense(grad_output),
            grad_features=grad_output if grad_features is None else grad_features,
            grad_targets=grad_output if grad_targets is None else grad_targets,
            stores_grad_features=int(grad_features is not None),
            stores_grad_targets=int(grad_targets is not None),
        )
