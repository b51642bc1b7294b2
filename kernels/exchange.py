"""The sum over the nets of a rollout whose programs hold one net each. A cooperative launch keeps them all resident.

The programs of one tile exchange 64-bit words through global memory. A word holds a float32 value and the number of
its round, so a reader polls the data itself, and no fence or counter is needed. The buffer starts as zeros, and is
`[2, n_nets + 1, block_m, block_d]` for each group of programs. Two halves are enough: a program writes round r + 2
only after it has read round r + 1, which every other program wrote after reading round r.

Every program sums in the same order, so all get the same bits and take the same adaptive steps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .blocks import get_columns

# Up to this many words, each program reads every net's block. Beyond it, each sums one chunk and publishes that.
MAX_GATHERED_WORDS = 4096
# Several seconds. A program that times out returns NaN, and does not wait again.
MAX_POLLS = tl.constexpr(2**22)
TIMED_OUT = tl.constexpr(-1)  # in place of the round index


class ExchangePlan(NamedTuple):
    size: int  # words for one group of programs
    block_d: int  # the state size, padded
    chunk: int  # words that one program sums, or 0 if it sums them all
    block_nets: int
    block_totals: int


def plan_exchange(n_nets: int, block_m: int, state_dim: int, num_warps: int) -> ExchangePlan:
    """A polled block has at least one word for each thread.

    In a smaller one, several threads would load the same word, and the loop would check only one of the copies.
    """
    block_d = triton.next_power_of_2(state_dim)
    words, thread_count = block_m * block_d, 32 * num_warps
    chunk = 0 if n_nets * words <= MAX_GATHERED_WORDS else triton.next_power_of_2(triton.cdiv(words, n_nets))
    block_nets = max(triton.next_power_of_2(n_nets), thread_count // (chunk or words))
    return ExchangePlan(2 * (n_nets + 1) * words, block_d, chunk, block_nets, max(1, thread_count // words))


@triton.jit
def _publish(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, round_index: tl.tensor) -> None:
    bits = values.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(pointers, ((round_index + 1).to(tl.int64) << 32) | bits, mask, cache_modifier=".cg")


@triton.jit
def _poll_and_sum(pointers: tl.tensor, mask: tl.tensor, round_index: tl.tensor) -> tl.tuple:
    """The sum over axis 0 of the values of this round, and the round index, or NaN and `TIMED_OUT`."""
    values = tl.zeros(pointers.shape, tl.float32)
    polls_left = tl.where(round_index == TIMED_OUT, 0, MAX_POLLS)
    is_missing = tl.full((), 1, tl.int32)
    while (is_missing != 0) & (polls_left > 0):
        words = tl.load(pointers, mask, 0, volatile=True)
        values = words.to(tl.int32).to(tl.float32, bitcast=True)
        is_stale = mask & ((words >> 32).to(tl.int32) != round_index + 1)
        is_missing = tl.max(is_stale.to(tl.int32))
        polls_left -= 1
    total = tl.where(is_missing != 0, float("nan"), tl.sum(values, 0))
    return total, tl.where(is_missing != 0, TIMED_OUT, round_index)


@triton.jit
def _get_word_mask(words: tl.tensor, tile: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Column j of a block is exchanged at position j % block_d of its row."""
    dimensions = (words - C.time_dim) & (C.exchange.block_d - 1)
    return (words < tile.row_count * C.exchange.block_d) & (dimensions < C.n_outputs)


@triton.jit
def sum_over_nets(
    block: tl.tensor, exchange: tl.tensor, round_index: tl.tensor, tile: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """The sum of the state columns of `block` over the programs of this tile, and the next round index."""
    is_state = get_columns(C.time_dim, C.n_outputs, C)[1]
    if C.uses_exchange:
        BLOCK_D: tl.constexpr = C.exchange.block_d
        WORDS: tl.constexpr = C.block_m * BLOCK_D
        net = tl.program_id(0)
        exchange += tl.program_id(1).to(tl.int64) * C.exchange.size + (round_index & 1) * (C.exchange.size // 2)
        own_words = tl.arange(0, C.block_m)[:, None] * BLOCK_D + tl.arange(0, C.block_n)[None, :] % BLOCK_D
        _publish(exchange + net * WORDS + own_words, block, tile.row_mask & is_state, round_index)

        nets = tl.arange(0, C.exchange.block_nets)[:, None]
        if C.exchange.chunk == 0:
            words = tl.arange(0, WORDS)[None, :]
            mask = (nets < C.n_nets) & _get_word_mask(words, tile, C)
            total, round_index = _poll_and_sum(exchange + nets * WORDS + words, mask, round_index)
        else:
            chunk_words = net * C.exchange.chunk + tl.arange(0, C.exchange.chunk)
            chunk_mask = _get_word_mask(chunk_words, tile, C)
            mask = (nets < C.n_nets) & chunk_mask[None, :]
            chunk_total, round_index = _poll_and_sum(exchange + nets * WORDS + chunk_words[None, :], mask, round_index)
            totals = exchange + C.n_nets * WORDS
            _publish(totals + chunk_words, chunk_total, chunk_mask, round_index)
            words = tl.arange(0, C.exchange.block_totals)[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
            total, round_index = _poll_and_sum(totals + words, _get_word_mask(words, tile, C), round_index)

        repeated = tl.broadcast_to(total.reshape(C.block_m, 1, BLOCK_D), (C.block_m, C.block_n // BLOCK_D, BLOCK_D))
        block = repeated.reshape(C.block_m, C.block_n)
        round_index = tl.where(round_index == TIMED_OUT, TIMED_OUT, round_index + 1)
    return tl.where(is_state, block, 0.0), round_index
