"""The kernel configurations that may serve a call. This module does not import Triton.

Candidates come in tiers. The check on the card times those of the first tier, and turns to the next tier only if none
of them passes. So the rules here only save compile time, and measurement decides.
"""

from itertools import pairwise
from typing import NamedTuple

from fe_fast.core.architecture import Architecture
from fe_fast.core.expression import Expression
from fe_fast.core.signatures import IntegrationSignature, RegressionSignature, Signature

MAX_WIDTH, MAX_COLUMNS, MAX_DEPTH, MAX_SOLVED_NETS = 256, 128, 16, 128
MAX_PHYSICS_NODES = 1024  # bounds the compile time

MIN_DOT_SIZE = 16  # of each side of a block that the tensor cores multiply
# Padded weights, with their gradient sums if those are needed. A multiprocessor has 65,536 registers.
MAX_REGISTER_WEIGHTS, MAX_REGISTER_BATCH = 40 * 1024, 1024
# Padded weights of one net. Each takes 6 bytes of shared memory, and a register while its gradient is summed.
MAX_RESIDENT_WEIGHTS, MAX_RESIDENT_DEPTH = 24 * 1024, 6
SMALL_TILE_MAX_ROWS, LARGE_TILE_MIN_ROWS = 8192, 8192  # samples times nets


class IntegrationCandidate(NamedTuple):
    layout: str
    block_m: int
    num_warps: int
    per_round: bool = False  # one launch for each sum over the nets, in place of one cooperative launch

    @property
    def name(self) -> str:
        return f"{self.layout}-m{self.block_m}-w{self.num_warps}{'-per-round' * self.per_round}"


class RegressionCandidate(NamedTuple):
    block_m: int
    num_warps: int
    is_sliced: bool  # whether several programs share a system's rows, and a second launch solves it

    @property
    def name(self) -> str:
        return f"cholesky-m{self.block_m}-w{self.num_warps}{'-sliced' * self.is_sliced}"


Candidate = IntegrationCandidate | RegressionCandidate


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _count_columns(architecture: Architecture) -> int:
    """A block holds a net's inputs, its features or its outputs."""
    return max(architecture.n_inputs, architecture.layer_sizes[0], architecture.n_outputs)


def get_size_limit_reason(architecture: Architecture) -> str | None:
    layer_sizes = architecture.layer_sizes
    for quantity, size, limit in (
        ("width", max(layer_sizes), MAX_WIDTH),
        ("number of inputs or outputs", _count_columns(architecture), MAX_COLUMNS),
        ("number of layers", len(layer_sizes) - 1, MAX_DEPTH),
    ):
        if size > limit:
            return f"a net's {quantity} may be up to {limit}, and for layer_sizes={list(layer_sizes)} it is {size}"
    return None


def get_physics_limit_reason(physics: Expression) -> str | None:
    if len(physics.nodes) > MAX_PHYSICS_NODES:
        return f"the physics may have up to {MAX_PHYSICS_NODES} nodes, and it has {len(physics.nodes)}"
    return None


def get_block_sizes(architecture: Architecture, layout: str) -> tuple[int, list[int]]:
    """The columns of a block of inputs or outputs, and the block size for each of `layer_sizes`."""
    sizes = architecture.layer_sizes
    min_size = 1 if layout == "register" else MIN_DOT_SIZE
    block_n = max(min_size, next_power_of_2(_count_columns(architecture)))
    block_sizes = [block_n, *(max(min_size, next_power_of_2(size)) for size in sizes[1:-1]), block_n]
    if layout == "streamed":
        block_sizes = [min(size, 64) for size in block_sizes]
    return block_n, block_sizes


def list_candidates(signature: Signature, multiprocessor_count: int) -> list[list[Candidate]]:
    if isinstance(signature, RegressionSignature):
        return _list_regression_candidates(signature)
    tiles, fallback_tiles = _list_tile_candidates(signature)
    tiers: list[list[Candidate]] = [[*tiles], [*fallback_tiles]]
    if signature.mix != "none":
        tiers.append([candidate._replace(per_round=True) for candidate in (tiles[0], fallback_tiles[0])])
        if signature.n_nets > multiprocessor_count:  # a cooperative launch may still fit, with several programs on each
            tiers[0].append(tiers[-1].pop(0))
        tiers[0][:0] = _list_register_candidates(signature)
    return tiers


def _count_padded_weights(architecture: Architecture, layout: str) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(get_block_sizes(architecture, layout)[1]))


def _list_register_candidates(signature: IntegrationSignature) -> list[IntegrationCandidate]:
    architecture = Architecture.from_key(signature.architecture_key)
    block_m = next_power_of_2(signature.n_nets)
    weight_count = block_m * _count_padded_weights(architecture, "register") * (1 + signature.needs_input_grad.weight)
    neuron_count = block_m * max(get_block_sizes(architecture, "register")[1])
    if signature.batch_bucket > MAX_REGISTER_BATCH or weight_count > MAX_REGISTER_WEIGHTS or neuron_count > 2048:
        return []
    # One thread for each neuron of the widest layer, as far as the registers allow.
    num_warps = min(max(neuron_count // 32, 1), 16)
    return [IntegrationCandidate("register", block_m, warps) for warps in sorted({num_warps, min(num_warps, 8)})]


def _list_tile_candidates(
    signature: IntegrationSignature,
) -> tuple[list[IntegrationCandidate], list[IntegrationCandidate]]:
    """The preferred candidates and their fallbacks. Below 64 rows, a product compiles to `mma.sync`, not `wgmma`."""
    architecture = Architecture.from_key(signature.architecture_key)
    row_count = signature.batch_bucket * signature.n_nets
    shapes = [(64, 4)]
    if row_count <= SMALL_TILE_MAX_ROWS:
        shapes.append((32, 2))
    # With 8 warps, a narrow layer's weight gradient would compile to the rejected `wgmma` of width 8.
    if row_count >= LARGE_TILE_MIN_ROWS and signature.batch_bucket >= 128 and not signature.needs_input_grad.weight:
        shapes.append((128, 8))
    streamed = [IntegrationCandidate("streamed", *shape) for shape in shapes]
    smallest = IntegrationCandidate("streamed", 32, 2)
    weight_count = _count_padded_weights(architecture, "resident")
    if weight_count > MAX_RESIDENT_WEIGHTS or len(architecture.layers) > MAX_RESIDENT_DEPTH:
        return streamed, [smallest]
    resident = [IntegrationCandidate("resident", *shape) for shape in shapes]
    if signature.needs_input_grad.weight and weight_count > MAX_RESIDENT_WEIGHTS // 2:
        return [streamed[0], *resident], [smallest]
    conservative = IntegrationCandidate("resident", 32, 2)
    return resident, [*[conservative] * (conservative not in resident), smallest, streamed[0]]


def _list_regression_candidates(signature: RegressionSignature) -> list[list[Candidate]]:
    num_warps = 4 if signature.n_nets <= 32 else 8
    candidates: list[Candidate] = []
    if signature.row_bucket > 256 and signature.system_bucket <= 256:
        candidates.append(RegressionCandidate(32, num_warps, is_sliced=True))
    candidates.append(RegressionCandidate(128 if signature.n_nets <= 16 else 32, num_warps, is_sliced=False))
    if signature.n_nets <= 16:  # one warp factors a small matrix without any barrier
        candidates.append(RegressionCandidate(32, 1, is_sliced=signature.row_bucket > 256))
    return [candidates]
