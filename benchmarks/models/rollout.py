"""A short `model.rollout`, in which the cost of scaling and validation shows."""

from collections.abc import Iterator
from functools import partial

import fe_fast

from ..implementations.jax_peers import Array, build_jit_workload
from .comparison import Baseline, Comparison
from .jax_model import JaxModel
from .trained import DT, get_model, simulate_van_der_pol, train_van_der_pol

STEP_COUNT = 10


def build_comparisons(device: str) -> Iterator[Comparison]:
    model = get_model(train_van_der_pol, device)
    states, times = (tensor.to(device) for tensor in simulate_van_der_pol(1, STEP_COUNT + 1))
    x0, coefficients = states[:, 0], model.get_mean_coefficients()[None]
    peer = JaxModel(model)
    substeps = peer.count_substeps(DT)

    def roll_out_peer(x0: Array, times: Array, coefficients: Array) -> tuple[Array]:
        return (peer.roll_out(x0, times, coefficients, None, substeps),)

    yield Comparison(
        f"model-rollout, {STEP_COUNT} steps",
        lambda: (model.rollout(x0, times, coefficients),),
        build_jit_workload(roll_out_peer, x0, times, coefficients),
        baseline=Baseline("rollout", partial(fe_fast.rollout, model.net, x0, times, coefficients, substeps=substeps)),
    )
