"""Matrix products on tensor cores, at the accuracy of float32.

A float32 value is exactly the sum of three bfloat16 terms. Of the nine products of terms, the six largest are summed.
The other three are below float32's rounding error.
"""

import triton
import triton.language as tl

# Triton's interpreter cannot multiply bfloat16, so there each term keeps its value in a float32.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _extract_term(x: tl.tensor, ROUNDS: tl.constexpr) -> tl.tuple:
    """The leading bfloat16 term of `x`, and the exact remainder."""
    bits = x.to(tl.int32, bitcast=True)
    if ROUNDS:
        bits += 0x8000
    leading = (bits & -0x10000).to(tl.float32, bitcast=True)
    if IS_INTERPRETED:
        term = leading
    else:
        term = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return term, x - leading


@triton.jit
def split_terms(x: tl.tensor, ROUNDS: tl.constexpr) -> tl.tuple:
    """The high, middle and low term. Rounding one operand of a product keeps the omitted products unbiased."""
    high, remainder = _extract_term(x, ROUNDS)
    middle, remainder = _extract_term(remainder, False)
    return high, middle, _extract_term(remainder, False)[0]


@triton.jit
def transpose_terms(terms: tl.tuple) -> tl.tuple:
    return tl.trans(terms[0]), tl.trans(terms[1]), tl.trans(terms[2])


@triton.jit
def multiply_terms(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Starts with the smallest products, since tensor cores truncate as they accumulate."""
    total = tl.dot(left[2], right[0])
    total = tl.dot(left[0], right[2], total)
    total = tl.dot(left[1], right[1], total)
    total = tl.dot(left[1], right[0], total)
    total = tl.dot(left[0], right[1], total)
    return tl.dot(left[0], right[0], total)


@triton.jit
def multiply_inputs(x: tl.tensor, right: tl.tuple) -> tl.tensor:
    """For a net's inputs, which may be infinite. Splitting infinity would give NaN, where float32 gives infinity."""
    is_infinite = tl.abs(x) == float("inf")
    total = multiply_terms(split_terms(tl.where(is_infinite, 0.0, x), False), right)
    return tl.dot(_extract_term(tl.where(is_infinite, x, 0.0), False)[0], right[0], total)


@triton.jit
def multiply_transposed(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """left' right: a sum over the rows of both."""
    return multiply_terms(transpose_terms(left), right)
