"""Cholesky factorisation and substitution of one float64 matrix that is held in registers."""

import triton
import triton.language as tl

EPSILON = tl.constexpr(2.0**-52)


@triton.jit
def _get_entry(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0.0))


@triton.jit
def _get_row(matrix: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, matrix.shape[0])[:, None] == index, matrix, 0.0), 0)


@triton.jit
def get_diagonal(matrix: tl.tensor) -> tl.tensor:
    indices = tl.arange(0, matrix.shape[0])
    return tl.sum(tl.where(indices[:, None] == indices[None, :], matrix, 0.0), 0)


@triton.jit
def factorise_gram(gram: tl.tensor, ridges: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Factors gram + diag(ridges) as U' D^-1 U, with no square root. D is the diagonal of the upper triangular U.

    Returns U, and whether every pivot is more than rounding could explain.
    """
    indices = tl.arange(0, gram.shape[0])
    matrix = tl.where(indices[:, None] == indices[None, :], gram + ridges[None, :], gram)
    min_pivots = EPSILON * K * get_diagonal(matrix)
    for j in range(K - 1):
        row = _get_row(matrix, j)
        multipliers = row / _get_entry(row, j)
        matrix = tl.where(indices[:, None] > j, matrix - multipliers[:, None] * row[None, :], matrix)
    is_positive = tl.min(((get_diagonal(matrix) > min_pivots) | (indices >= K)).to(tl.int32)) == 1
    return tl.where(indices[:, None] <= indices[None, :], matrix, 0.0), is_positive


@triton.jit
def solve_factored(factor: tl.tensor, x: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Solves U' D^-1 U y = x."""
    indices = tl.arange(0, x.shape[0])
    reciprocals = tl.where(indices < K, 1 / get_diagonal(factor), 0.0)
    unit_factor = factor * reciprocals[:, None]
    for j in range(K - 1):
        x = tl.where(indices > j, x - _get_entry(x, j) * _get_row(unit_factor, j), x)
    x = tl.where(indices < K, x * reciprocals, 0.0)
    for rows_done in range(1, K):
        j = K - 1 - rows_done
        known = tl.sum(tl.where((indices > j) & (indices < K), _get_row(unit_factor, j) * x, 0.0))
        x = tl.where(indices == j, x - known, x)
    return x
