"""`estimator.update` along recorded runs, for one system and for many."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, pairwise

import jax
from torch import Tensor

import fe_fast

from ..implementations.jax_peers import Array, to_jax
from .comparison import Baseline, Comparison
from .jax_estimator import JaxEstimator
from .jax_model import JaxModel
from .trained import DT, get_model, simulate_van_der_pol, train_van_der_pol

FORGETTING = 0.99
POINT_COUNT = 200  # the runs then start again
CHECK_CALLS = 60  # more than a window, so that no two predictions are equal


def build_comparisons(device: str) -> Iterator[Comparison]:
    for system_count in (1, 1024):
        yield _build_comparison(system_count, device)


def _build_comparison(system_count: int, device: str) -> Comparison:
    model = get_model(train_van_der_pol, device)
    states = simulate_van_der_pol(system_count, POINT_COUNT)[0].to(device).transpose(0, 1).contiguous().unbind()
    estimator = model.online(model.get_mean_coefficients().expand(system_count, -1, -1), FORGETTING)
    transitions = cycle(pairwise(states))

    def run() -> tuple[Tensor]:
        return (estimator.update(*next(transitions), DT),)

    peer = JaxEstimator(model, JaxModel(model), DT, FORGETTING)
    update_peer, peer_state = jax.jit(peer.update, donate_argnums=0), peer.make_state(system_count)
    peer_transitions = cycle(pairwise([to_jax(state) for state in states]))

    def run_peer() -> tuple[Array]:
        nonlocal peer_state
        peer_state = update_peer(peer_state, *next(peer_transitions))
        return (peer_state.coefficients.block_until_ready(),)

    baseline = Baseline("increments", partial(fe_fast.increments, model.net, states[0], DT))
    name = "online, 1 system" if system_count == 1 else f"online, {system_count} systems"
    return Comparison(name, run, run_peer, tolerance=1e-2, check_calls=CHECK_CALLS, baseline=baseline)
