"""Everything that decides which GPU kernel serves a call. Signatures are hashable, and JSON can store them."""

from typing import NamedTuple

from .operands import NO_GRADIENTS, NeedsInputGrad
from .tableaus import EULER, Tableau

# Calls whose sizes differ by less than this factor share a signature, up to a size that fills any card.
BUCKET_RATIO, MAX_BUCKET = 4, 4**8


class HasSeed(NamedTuple):
    """The operands that have tangents. A kernel computes tangents if any does."""

    x: bool = False
    controls: bool = False
    coefficients: bool = False


class IntegrationSignature(NamedTuple):
    architecture_key: str
    tableau_key: str
    mix: str
    n_nets: int
    has_dt: bool
    time_dim: int
    control_dim: int
    coefficient_rows: int  # q, or 0 without coefficients
    needs_input_grad: NeedsInputGrad
    batch_bucket: int  # of the samples, or with tangents of the pairs of a sample and a direction
    allows_tf32: bool  # changes the speed of the torch backend, which is one of the candidates
    has_seed: HasSeed = HasSeed()
    physics_key: str | None = None  # of the physics' structure, as from `split_parameters`

    def is_adaptive(self) -> bool:
        return bool(Tableau.from_key(self.tableau_key).error)

    def get_round_signature(self) -> "IntegrationSignature":
        """Of each launch, if this rollout takes one launch for each sum over the nets."""
        needs = self.needs_input_grad
        is_step = self.mix == "step"
        needs = NeedsInputGrad(needs.weight, True, needs.controls and is_step) if any(needs) else NO_GRADIENTS
        has_seed = HasSeed(any(self.has_seed), self.has_seed.controls and is_step)
        signature = self._replace(mix="none", coefficient_rows=0, physics_key=None)
        signature = signature._replace(needs_input_grad=needs, has_seed=has_seed)
        return (
            signature if is_step else signature._replace(tableau_key=EULER.key, has_dt=False, time_dim=0, control_dim=0)
        )

    def without_buckets(self) -> "IntegrationSignature":
        """Signatures that differ only in their buckets compile to the same binaries."""
        return self._replace(batch_bucket=0, allows_tf32=False)


class RegressionSignature(NamedTuple):
    n_nets: int
    has_weights: bool
    system_bucket: int
    row_bucket: int  # equations of one system

    def without_buckets(self) -> "RegressionSignature":
        return self._replace(system_bucket=0, row_bucket=0)


Signature = IntegrationSignature | RegressionSignature


def get_bucket(size: int) -> int:
    """The smallest power of `BUCKET_RATIO` that is at least `size`, or `MAX_BUCKET`."""
    bucket = 1
    while bucket < size and bucket < MAX_BUCKET:
        bucket *= BUCKET_RATIO
    return bucket
