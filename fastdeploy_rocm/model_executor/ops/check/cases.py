"""Each op with seeded inputs, for the sizes of a model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops import Device

from .balance import choosing_replicas
from .latent import latent_cases

Call = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[Device], Call]  # puts the same inputs on any device
    bytes_moved: int
    flops: int = 0
    product: tuple[int, int, int] | None = None  # m, n and k, if a BLAS can do the same
    exact: bool = False


@dataclass(frozen=True)
class Sizes:
    rows: tuple[int, ...]  # tokens in a step
    matrices: tuple[tuple[int, int], ...]  # [n, k]
    hidden: int
    vocab: int
    width: int  # of an expert, or of the dense FFN
    routed: int  # experts that the router chooses from; none in a dense model
    held: int  # experts on one GPU
    top_k: int
    attention: tuple[tuple[int, int, int], ...]  # heads, KV heads, head size
    context: int
    latent_heads: int = 0


SIZES = {
    "deepseek-v3": Sizes(
        rows=(1, 16, 2048),
        matrices=((2112, 7168), (24576, 1536), (7168, 16384), (36864, 7168), (7168, 18432)),
        hidden=7168,
        vocab=129280,
        width=2048,
        routed=256,
        held=32,
        top_k=8,
        attention=(),
        context=4096,
        latent_heads=128,
    ),
    "llama-3-8b": Sizes(
        rows=(1, 16, 2048),
        matrices=((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
        hidden=4096,
        vocab=128256,
        width=14336,
        routed=0,
        held=1,
        top_k=1,
        attention=((32, 8, 128),),
        context=4096,
    ),
    "small": Sizes(
        rows=(3, 40, 130),
        matrices=((75, 808), (17, 37)),
        hidden=72,
        vocab=1003,
        width=270,
        routed=70,
        held=3,
        top_k=2,
        attention=((2, 1, 64), (1, 1, 128), (1, 1, 256)),
        context=272,
        latent_heads=2,
    ),
}


@cache
def _noise() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(100_003, np.float32)


def _normal(seed: int, *shape: int, scale: float = 1.0, dtype: Any = np.float32) -> NDArray[Any]:
    """A prime number of values over and over: fresh ones for gigabytes would take minutes."""
    return np.resize(np.roll(_noise() * scale, 7919 * seed).astype(dtype), shape)


def _put(device: Device, values: Any, dtype: Any = np.float32) -> Tensor:
    return device.fetch(ops.share_array(np.array(values, dtype)))


def bf16_matrix(device: Device, seed: int, rows: int, k: int, is_weight: bool = False) -> Tensor:
    values = _normal(seed, rows, k, scale=k**-0.5 if is_weight else 1, dtype=ml_dtypes.bfloat16)
    return device.fetch(ops.bf16_tensor(values))


def product_inputs(device: Device, m: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    return bf16_matrix(device, 1, m, k), bf16_matrix(device, 2, n, k, is_weight=True)


def _product(m: int, n: int, k: int, packed: bool = True) -> Case:
    def prepare(device: Device) -> Call:
        x, plain = product_inputs(device, m, n, k)
        weight = ops.pack_weight(plain) if packed else plain
        return lambda: [ops.skinny_gemm(x, weight)]

    name = f"linear {m} x {n} x {k}" + ("" if packed else ", not packed")
    return Case(name, prepare, 2 * (n * k + m * k + m * n), 2 * m * n * k, (m, n, k))


def _ffn(tokens: int, s: Sizes) -> Case:
    ids = np.argsort(_normal(3, tokens, s.held), axis=1)[:, : s.top_k]

    def prepare(device: Device) -> Call:
        experts = ops.PackedExperts(s.held, s.hidden, s.width, device)
        for e in np.unique(ids).tolist():
            experts.write_gate(bf16_matrix(device, 3 * e, s.width, s.hidden, True), expert=e)
            experts.write_up(bf16_matrix(device, 3 * e + 1, s.width, s.hidden, True), expert=e)
            experts.write_down(bf16_matrix(device, 3 * e + 2, s.hidden, s.width, True), expert=e)
        x = bf16_matrix(device, -1, tokens, s.hidden)
        picks = _put(device, ids, np.int64) if s.routed else None
        return lambda: [ops.expert_ffn(x, picks, experts)]

    name = f"experts {tokens} x {s.top_k} of {s.held}" if s.routed else f"dense FFN {tokens}"
    size = 6 * s.hidden * s.width
    return Case(name, prepare, size * len(np.unique(ids)), size * ids.size)


def _simple(name: str, size: int, op: Callable[..., Any], inputs: Callable[[Device], Any]) -> Case:
    def prepare(device: Device) -> Call:
        arguments = inputs(device)
        return lambda: [out] if isinstance(out := op(*arguments), Tensor) else out

    return Case(name, prepare, size)


def _routing(tokens: int, s: Sizes) -> Iterator[Case]:
    # On a coarse grid, so that rounding cannot change the choice.
    logits = np.round(_normal(5, tokens, s.routed, scale=8)) / 8
    bias = _normal(7, s.routed, scale=0.1)
    groups = math.gcd(s.routed, 8)
    rule = groups, -(-groups // 2), s.top_k

    def redundant(d: Device) -> tuple[Any, ...]:
        """Both of an expert's entries name one slot: the order of their turns is not fixed."""
        slots, ones = np.arange(s.routed)[::-1, None].repeat(2, 1), np.ones(s.routed)
        tables = (_put(d, table, np.int32) for table in (slots, 2 * ones, ones))
        return _put(d, logits), *tables, None, s.top_k, True, False, 2

    yield _simple(
        f"top-k {tokens}",
        logits.nbytes,
        ops.moe_topk_select,
        lambda d: (_put(d, logits), None, s.top_k, True),
    )
    yield _simple(
        f"redundant top-k {tokens}", logits.nbytes, ops.moe_redundant_topk_select, redundant
    )
    yield _simple(
        f"grouped top-k {tokens}",
        logits.nbytes,
        ops.group_limited_topk,
        lambda d: (_put(d, logits), *rule, False, 16.0),
    )
    yield _simple(
        f"sigmoid top-k {tokens}",
        2 * logits.nbytes,
        ops.get_moe_scores,
        lambda d: (_put(d, logits), *rule, 2.5, _put(d, bias), True),
    )


def _row_ops(tokens: int, s: Sizes) -> Iterator[Case]:
    size, rows = tokens * s.hidden, np.arange(tokens)[::-1]

    def x(d: Device) -> Tensor:
        return _put(d, _normal(1, tokens, s.hidden))

    def delta(d: Device, count: int = tokens) -> Tensor:
        return bf16_matrix(d, 2, count, s.hidden)

    yield _simple(
        f"embedding {tokens}",
        6 * size,
        ops.embedding,
        lambda d: (_put(d, rows, np.int32), ops.pack_weight(delta(d)), 3.0),
    )
    yield _simple(
        f"norm {tokens}",
        16 * size,
        ops.add_rms_norm,
        lambda d: (x(d), delta(d), _put(d, _normal(3, s.hidden)), 1e-6, 0.5, True),
    )
    yield _simple(
        f"take rows {tokens}", 8 * size, ops.take_rows, lambda d: (x(d), _put(d, rows, np.int32))
    )
    if not s.routed:
        return
    yield _simple(
        f"router {tokens}",
        4 * (size + s.routed * s.hidden),
        ops.router_logits,
        lambda d: (x(d), _put(d, _normal(4, s.routed, s.hidden))),
    )
    yield from _routing(tokens, s)
    yield Case(
        f"replicas {tokens}", choosing_replicas(tokens, s.top_k, s.routed), 24 * tokens * s.top_k
    )
    picks = _normal(6, tokens, s.top_k)
    yield _simple(
        f"combine {tokens}",
        2 * size * (s.top_k + 1),
        ops.moe_combine,
        lambda d: (delta(d, picks.size), _put(d, np.sign(picks), np.int64), _put(d, picks)),
    )


def _attention(tokens: int, heads: int, kv_heads: int, dim: int, context: int) -> Iterator[Case]:
    """A few tokens each end a sequence of their own, and many are the end of one."""
    sequences, block = tokens if tokens <= 16 else 1, 16
    queries, slots = tokens // sequences, sequences * context
    table = np.random.default_rng(0).permutation(slots // block)
    in_order = (table[:, None] * block + np.arange(block)).ravel()
    positions = np.tile(np.arange(context - queries, context), sequences)

    def rotary(d: Device, count: int, cache: Tensor) -> Callable[[], Tensor]:
        qkv = _put(d, _normal(1, count, (heads + 2 * kv_heads) * dim))
        at, targets = _put(d, np.arange(count), np.int32), _put(d, in_order[:count], np.int32)
        frequencies = _put(d, _normal(2, dim // 2))
        return lambda: ops.rotary_cache(
            qkv, ops.rotary_table(at, frequencies), targets, cache, heads
        )

    def prepare_rotary(d: Device) -> Call:
        call = rotary(d, tokens, ops.new_kv_cache(slots, kv_heads, dim, d))
        return lambda: [call()]

    def prepare(d: Device) -> Call:
        cache = ops.new_kv_cache(slots, kv_heads, dim, d)
        rotary(d, slots, cache)()
        q = bf16_matrix(d, 3, tokens * heads, dim).reshape([tokens, heads, dim])
        bounds = np.arange(sequences + 1)
        layout = positions, bounds * queries, bounds * context // block, table
        at, starts, table_starts, blocks = (_put(d, part, np.int32) for part in layout)
        return lambda: [
            ops.paged_attention(q, cache, at, starts, table_starts, blocks, block, dim**-0.5)
        ]

    yield Case(
        f"rotary {tokens}, head {dim}", prepare_rotary, 6 * tokens * (heads + 2 * kv_heads) * dim
    )
    yield Case(
        f"attention {sequences} x {queries} over {context}, head {dim}",
        prepare,
        4 * dim * (slots * kv_heads + tokens * heads),
        4 * heads * dim * int((positions + 1).sum()),
    )


def _sampling(rows: int, vocab: int) -> Iterator[Case]:
    # A few tokens hold nearly all the mass, so that rounding cannot move a draw.
    logits = np.round(_normal(1, rows, vocab, scale=24)) / 4
    reals = np.resize([[1, 0.9, 0, 1, 0, 0], [2, 1, 0.01, 2, 1, 1], [0, 1, 0, 1, 0, 0]], (rows, 6))
    integers = [[r, 5, 40 * (r % 2), 0, r % 3, 3 * (r % 3), 4 * (r % 3)] for r in range(rows)]
    best = np.argsort(-logits[-1])[:8]
    yield _simple(
        f"sample {rows}",
        logits.nbytes,
        ops.sample,
        lambda d: (
            _put(d, logits),
            _put(d, reals),
            _put(d, integers, np.int64),
            _put(d, best, np.int32),
        ),
    )
    allowed = np.full((rows, -(-vocab // 32)), -1)
    yield _simple(
        f"adjust {rows}",
        2 * logits.nbytes,
        ops.adjust_logits,
        lambda d: (
            _put(d, logits),
            *(_put(d, part, np.int32) for part in (allowed, range(rows + 1), range(rows))),
            _put(d, range(rows)),
        ),
    )
    yield _simple(
        f"logprobs {rows}",
        logits.nbytes,
        ops.top_logprobs,
        lambda d: (_put(d, logits), _put(d, range(rows), np.int32), 5),
    )


def _rounding(hidden: int) -> Case:
    """One product, rounded once: truncation would hide within any tolerance."""

    def inputs(d: Device) -> tuple[Tensor, ...]:
        return bf16_matrix(d, 1, 1, hidden), _put(d, [[0]], np.int64), _put(d, [[1.37]])

    return replace(_simple("rounding", 4 * hidden, ops.moe_combine, inputs), exact=True)


def cases(s: Sizes) -> Iterator[Case]:
    yield _rounding(s.hidden)
    for tokens in s.rows:
        for n, k in s.matrices:
            yield _product(tokens, n, k)
        yield _ffn(tokens, s)
        yield from _row_ops(tokens, s)
        for heads, kv_heads, dim in s.attention:
            yield from _attention(tokens, heads, kv_heads, dim, s.context)
        if s.latent_heads:
            yield from (Case(*each) for each in latent_cases(tokens, s.latent_heads, s.context))
        if tokens <= 16:
            yield _product(tokens, *max(s.matrices, key=math.prod), packed=False)
            yield _product(tokens, s.vocab, s.hidden)
            yield from _sampling(tokens, s.vocab)
