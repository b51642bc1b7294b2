"""ATen's reductions and matrix operators. Each function has the operator's signature, with an object array of
`Scalar`s for each tensor. Of several results, it returns the first."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ...core.expression import MAX_DERIVED_NODE_COUNT
from ...core.expression_builder import Scalar
from .elementwise import ELEMENTWISE_OPS, compute_maximum, compute_minimum, exp, select, sqrt

Dims = int | Sequence[int] | None


def _reduce(
    combine: Callable[..., Any], x: np.ndarray, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> np.ndarray:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    result = x
    for axis in dims if x.ndim else ():
        result = np.frompyfunc(combine, 2, 1).reduce(result, axis, keepdims=True)
    return result if keepdim or not x.ndim else result.squeeze(tuple(dims))


def _compute_mean(x: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
    total = _reduce(operator.add, x, *args, **kwargs)
    return total / (x.size // total.size)


def _compute_norm(x: np.ndarray, order: float = 2, *args: Any, **kwargs: Any) -> np.ndarray:
    if math.isinf(order):
        return _reduce(compute_maximum if order > 0 else compute_minimum, abs(x), *args, **kwargs)
    total = _reduce(operator.add, x * x if order == 2 else abs(x) ** order, *args, **kwargs)
    # torch's norms have the subgradient 0 at 0.
    return np.frompyfunc(lambda value: select(value, value ** (1 / order), 0.0), 1, 1)(total)


def _compute_softmax(x: np.ndarray, dim: int, half_to_float: bool) -> np.ndarray:
    exponentials = np.frompyfunc(exp, 1, 1)(x - _reduce(compute_maximum, x, dim, keepdim=True))
    return exponentials / _reduce(operator.add, exponentials, dim, keepdim=True)


def _multiply_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    product_count = a.size * (b.shape[-1] if b.ndim > 1 else 1)
    if product_count > MAX_DERIVED_NODE_COUNT:
        raise ValueError(f"a matrix product has {product_count} terms, and the limit is {MAX_DERIVED_NODE_COUNT}")
    return a @ b


def _add_product(bias: np.ndarray, a: np.ndarray, b: np.ndarray, beta: float = 1, alpha: float = 1) -> np.ndarray:
    return bias * beta + _multiply_matrices(a, b) * alpha


def _compute_cross_product(a: np.ndarray, b: np.ndarray, dim: int = -1) -> np.ndarray:
    following, preceding = [1, 2, 0], [2, 0, 1]
    return a.take(following, dim) * b.take(preceding, dim) - a.take(preceding, dim) * b.take(following, dim)


def _triangulate(rows: np.ndarray) -> Any:
    """Gaussian elimination with partial pivoting, in place, on `[n, n + k]`. Returns the determinant."""
    select_row = np.frompyfunc(select, 3, 1)
    determinant: Any = 1.0
    for pivot in range(len(rows)):
        remaining = rows[pivot:, pivot:]
        for row in range(1, len(remaining)):
            if remaining[row, 0].constant != 0:
                is_larger = abs(remaining[row, 0]) > abs(remaining[0, 0])
                remaining[[0, row]] = select_row(is_larger, remaining[[row, 0]], remaining[[0, row]])
                determinant *= select(is_larger, -1.0, 1.0)
        remaining[1:] -= remaining[1:, :1] / remaining[:1, :1] * remaining[:1]
        determinant *= remaining[0, 0]
    return determinant


@partial(np.vectorize, signature="(n,n),(n,k)->(n,k)", otypes=[object])
def _solve_system(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    rows = np.concatenate([matrix, right_side], axis=1)
    _triangulate(rows)
    solution = rows[:, len(rows) :]
    for row in reversed(range(len(rows))):
        solution[row] /= rows[row, row : row + 1]
        solution[:row] -= rows[:row, row : row + 1] * solution[row]
    return solution


def _solve(matrix: np.ndarray, right_side: np.ndarray, left: bool = True, check_errors: bool = False) -> np.ndarray:
    if not left:
        return _solve_system(matrix.swapaxes(-1, -2), right_side.swapaxes(-1, -2)).swapaxes(-1, -2)
    if right_side.ndim == 1 or right_side.shape == matrix.shape[:-1]:
        return _solve_system(matrix, right_side[..., None])[..., 0]
    return _solve_system(matrix, right_side)


def _invert(matrix: np.ndarray, check_errors: bool = False) -> np.ndarray:
    return _solve_system(matrix, np.eye(matrix.shape[-1]))


@partial(np.vectorize, signature="(n,n)->()", otypes=[object])
def _compute_determinant(matrix: np.ndarray) -> Scalar:
    """Expands along the first row up to n = 3, which also holds for singular matrices."""
    if len(matrix) > 3:
        return _triangulate(matrix.copy())
    if len(matrix) == 1:
        return matrix[0, 0]
    minors = [_compute_determinant(np.delete(matrix[1:], column, 1)).item() for column in range(len(matrix))]
    return reduce(operator.add, [matrix[0, column] * minor * (-1) ** column for column, minor in enumerate(minors)])


def _factor_cholesky(matrix: np.ndarray, upper: bool = False, check_errors: bool = False) -> np.ndarray:
    remaining = (matrix.swapaxes(-1, -2) if upper else matrix).copy()
    factor = matrix * 0.0
    for pivot in range(matrix.shape[-1]):
        column = remaining[..., pivot:, pivot] / np.frompyfunc(sqrt, 1, 1)(remaining[..., pivot, pivot, None])
        factor[..., pivot:, pivot] = column
        remaining[..., pivot:, pivot:] -= column[..., :, None] * column[..., None, :]
    return factor.swapaxes(-1, -2) if upper else factor


def _solve_cholesky(right_side: np.ndarray, factor: np.ndarray, upper: bool = False) -> np.ndarray:
    lower = (factor.swapaxes(-1, -2) if upper else factor) * np.tri(factor.shape[-1])
    return _solve_system(lower.swapaxes(-1, -2), _solve_system(lower, right_side))


def _solve_triangular(
    matrix: np.ndarray, right_side: np.ndarray, upper: bool, left: bool = True, unitriangular: bool = False
) -> np.ndarray:
    size = matrix.shape[-1]
    mask = np.tri(size, k=-unitriangular)
    triangle = matrix * (mask.T if upper else mask) + unitriangular * np.eye(size)
    if left:
        return _solve_system(triangle, right_side)
    return _solve(triangle, right_side, left=False)


ARRAY_OPS: dict[str, Callable[..., Any]] = {
    "sum": partial(_reduce, operator.add),
    "prod": partial(_reduce, operator.mul),
    "mean": _compute_mean,
    "cumsum": lambda x, dim, dtype=None: x.cumsum(dim),
    "cumprod": lambda x, dim, dtype=None: x.cumprod(dim),
    **dict.fromkeys(("max", "amax"), partial(_reduce, compute_maximum)),
    **dict.fromkeys(("min", "amin"), partial(_reduce, compute_minimum)),
    "any": partial(_reduce, ELEMENTWISE_OPS["logical_or"]),
    "all": partial(_reduce, ELEMENTWISE_OPS["logical_and"]),
    "linalg_vector_norm": _compute_norm,
    "_softmax": _compute_softmax,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _multiply_matrices),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _add_product),
    "linalg_cross": _compute_cross_product,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _invert,
    "_linalg_det": _compute_determinant,
    "linalg_cholesky_ex": _factor_cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _solve_cholesky,
}
