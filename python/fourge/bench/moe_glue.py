"""The sort and the sum that a peer's grouped products leave to their caller.

A serving engine has kernels for both. PyTorch's would take a dozen launches, and slow the peer unfairly.
"""

# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

PAIRS_AT_ONCE = 2048
COLUMNS_AT_ONCE = 1024


@triton.jit(do_not_specialize=["pairs"])
def _place(ids, cursors, order, pairs, CHUNK: tl.constexpr):
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + pair, pair < pairs, other=0)
    place = tl.atomic_add(cursors + expert, 1, pair < pairs, sem="relaxed")
    tl.store(order + place, pair, pair < pairs)


@triton.jit(do_not_specialize=["pairs", "rows"])
def _lay_out(
    ids, cursors, order, block_experts, total, pairs, rows,
    BINS: tl.constexpr, CHUNK: tl.constexpr, ALSO_PLACE: tl.constexpr,
):  # fmt: skip
    experts = tl.arange(0, BINS)
    counts = tl.where(experts == 0, pairs - tl.cdiv(pairs, CHUNK) * CHUNK, 0)  # the tail is read as zeros
    for first in range(0, pairs, CHUNK):
        pair = first + tl.arange(0, CHUNK)
        counts += tl.histogram(tl.load(ids + pair, pair < pairs, other=0), BINS)
    blocks = (counts + rows - 1) // rows
    starts = tl.cumsum(blocks, 0) - blocks
    tl.store(cursors + experts, starts * rows)
    tl.store(total, tl.sum(blocks, 0) * rows)
    for block in range(tl.max(blocks, 0)):
        tl.store(block_experts + starts + block, experts, block < blocks)
    for first in range(0, rows, 16):
        padding = counts[:, None] + first + tl.arange(0, 16)[None, :]
        tl.store(order + starts[:, None] * rows + padding, pairs, padding < blocks[:, None] * rows)
    if ALSO_PLACE:
        tl.debug_barrier()
        _place(ids, cursors, order, pairs, CHUNK)


def sort_into_blocks(ids: Tensor, experts: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the pairs in blocks of `rows` for one expert, each block's expert, and the rows in use.

    A block is padded with the number of pairs.
    """
    pairs, bins = ids.numel(), max(triton.next_power_of_2(experts), 32)
    blocks = pairs // rows + min(experts, pairs)
    cursors, order, block_experts, total = (ids.new_empty(size) for size in (bins, blocks * rows, blocks, 1))
    one_launch = pairs <= PAIRS_AT_ONCE
    chunk, warps = (128, 4) if pairs <= 128 else (PAIRS_AT_ONCE, 16)
    _lay_out[1,](
        ids, cursors, order, block_experts, total, pairs, rows, bins, chunk, one_launch, num_warps=warps
    )
    if not one_launch:
        _place[triton.cdiv(pairs, 256),](ids, cursors, order, pairs, 256)
    return order, block_experts, total


@triton.jit
def _weighted_sum(terms, weights, out, width, TOP_K: tl.constexpr, CHUNK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros([CHUNK], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total += tl.load(terms + pair * width + columns, columns < width) * tl.load(weights + pair)
    tl.store(out + token * width + columns, total, columns < width)


def weighted_sum(terms: Tensor, weights: Tensor) -> Tensor:
    """Of `[T * k, H]` terms with fp32 `[T, k]` weights."""
    (tokens, top_k), width = weights.shape, terms.shape[1]
    out = torch.empty(tokens, width, dtype=terms.dtype, device=terms.device)
    _weighted_sum[tokens, triton.cdiv(width, COLUMNS_AT_ONCE)](
        terms, weights, out, width, top_k, COLUMNS_AT_ONCE
    )
    return out
