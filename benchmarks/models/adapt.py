"""`model.adapt` on 100 points of each system, without and with measurement noise."""

from collections.abc import Iterator

import jax
import torch

import fe_fast

from ..implementations.jax_peers import Array, build_jit_workload
from .comparison import Comparison
from .jax_estimation import JaxEstimator
from .trained import DT, get_model, simulate_van_der_pol, train_van_der_pol

POINT_COUNT, NOISE = 100, 0.015
SYSTEM_COUNTS = (1, 256)
# On a CPU the peer fits this many systems together. More would leave the cache, and wait for the slowest to converge.
PEER_GROUP_SIZE = 16
TOLERANCE = 1e-3  # rounding may make one side take a further iteration for a system


def build_comparisons(device: str) -> Iterator[Comparison]:
    model = get_model(train_van_der_pol, device)
    for noise in 0, NOISE:
        for system_count in SYSTEM_COUNTS:
            yield _build_comparison(model, system_count, noise, device)


def _build_comparison(model: fe_fast.FunctionEncoder, system_count: int, noise: float, device: str) -> Comparison:
    states, times = simulate_van_der_pol(system_count, POINT_COUNT)
    states += noise * torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    states, times = states.to(device), times.to(device)
    group_size = min(system_count, PEER_GROUP_SIZE) if device == "cpu" else system_count
    peer = JaxEstimator(model, DT, POINT_COUNT, min_length_ratio=0 if system_count == 1 else 0.9)

    def adapt_peer(states: Array) -> tuple[Array]:
        coefficients = jax.lax.map(peer.adapt, states.reshape(-1, group_size, *states.shape[1:]))
        return (coefficients.reshape(system_count, *coefficients.shape[2:]),)

    return Comparison(
        f"model-adapt, {system_count} {'noisy ' * (noise > 0)}system{'s' * (system_count > 1)}",
        lambda: (model.adapt(states, times),),
        build_jit_workload(adapt_peer, states),
        tolerance=TOLERANCE,
    )
