"""Each activation and its derivative. Comparisons are arranged so that NaN comes out as NaN."""

import triton
import triton.language as tl


@triton.jit
def _compute_decay(x: tl.tensor) -> tl.tensor:
    """exp(-|x|). `tl.exp` alone loses accuracy in proportion to |x|."""
    x = tl.where(tl.abs(x) > 104.0, 104.0, tl.abs(x))
    exponent = tl.floor(x * 1.44269504 + 0.5)
    remainder = (exponent * 0.693359375 - x) - exponent * 2.12194440e-4  # log(2), in two parts
    return tl.exp(remainder) * tl.exp2(-exponent)


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    # 1 - 2 / (exp(2x) + 1) cancels near 0, where Cephes' minimax polynomial takes over.
    square = x * x
    series = -0.05373971 + square * (0.02063909 - square * 0.00570499)
    near = x + x * square * (-0.33333280 + square * (0.13331442 + square * series))
    root = tl.rsqrt(tl.exp2(tl.abs(x) * 2.88539008) + 1)  # one instruction, where a division takes several
    far = 1 - 2 * root * root
    return tl.where(square < 0.39, near, tl.where(x < 0, -far, far))


@triton.jit
def _compute_sigmoid(x: tl.tensor) -> tl.tensor:
    decay = _compute_decay(x)
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The value and the derivative. The compiler drops a derivative that goes unused."""
    if ACTIVATION == "tanh":
        value = compute_tanh(x)
        derivative = 1 - value * value
    elif ACTIVATION == "relu":
        value = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        derivative = tl.where(value <= 0, 0.0, 1.0)
    elif ACTIVATION == "sigmoid":
        value = _compute_sigmoid(x)
        derivative = value * (1 - value)
    elif ACTIVATION == "silu":
        gate = _compute_sigmoid(x)
        value = x * gate
        derivative = gate + value * (1 - gate)
    elif ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.70710678)
        value = x * gate
        derivative = gate + x * 0.39894228 * _compute_decay(0.5 * x * x)
    else:
        tl.static_assert(ACTIVATION == "softplus")
        decay = _compute_decay(x)
        rounded = (1 + decay) - 1
        value = tl.where(x < 0, 0.0, x) + tl.where(rounded == 0, decay, tl.log(1 + decay) * (decay / rounded))
        derivative = _compute_sigmoid(x)
    return value, derivative
