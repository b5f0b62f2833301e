"""Latent attention at DeepSeek's sizes, with seeded inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops

LATENT, ROPE, PLAIN, BLOCK = 512, 64, 128, 16

Call = Callable[[], list[Tensor]]


def latent_cases(
    tokens: int, heads: int, context: int
) -> Iterator[tuple[str, Callable[[ops.Device], Call], int, int]]:
    """Names, calls, bytes and operations. A few tokens each end a sequence, and many end one."""
    sequences = tokens if tokens <= 16 else 1
    slots, row = sequences * context, LATENT + ROPE
    positions = np.tile(np.arange(context - tokens // sequences, context), sequences)

    def noise(d: ops.Device, *shape: int, scale: float = 1, bf16: bool = False) -> Tensor:
        some = np.random.default_rng(shape).standard_normal(10_007, np.float32)
        values = np.resize(some * np.float32(scale), shape)
        return d.fetch(ops.bf16_tensor(values) if bf16 else ops.share_array(values))

    def ints(d: ops.Device, values: np.ndarray) -> Tensor:
        return d.fetch(ops.share_array(values.astype(np.int32)))

    def storing(d: ops.Device, count: int, of_heads: int) -> tuple[Call, Tensor]:
        cache = ops.new_latent_cache(slots, LATENT, ROPE, d)
        rows = noise(d, count, of_heads * (PLAIN + ROPE)), noise(d, count, row)
        place = noise(d, count, ROPE), ints(d, np.arange(count)), cache
        return partial(ops.latent_cache, *rows, noise(d, LATENT), 1e-6, *place, of_heads), cache

    def attending(d: ops.Device) -> Call:
        store, cache = storing(d, slots, 1)
        store()
        absorbed, turned = (noise(d, tokens, heads, size, bf16=True) for size in (LATENT, ROPE))
        bounds = np.arange(sequences + 1)
        table = np.random.default_rng(0).permutation(slots // BLOCK)
        layout = positions, bounds * tokens // sequences, bounds * context // BLOCK, table
        at, starts, table_starts, blocks = (ints(d, part) for part in layout)
        arguments = absorbed, turned, cache, at, starts, table_starts, blocks, BLOCK, row**-0.5
        return lambda: [ops.latent_attention(*arguments)]

    def absorbing(d: ops.Device) -> Call:
        weight = ops.PackedWeight(LATENT, PLAIN, heads, d)
        matrices = noise(d, heads * LATENT, PLAIN, scale=PLAIN**-0.5, bf16=True)
        for head in range(heads):
            weight.write(matrices[head * LATENT : (head + 1) * LATENT], matrix=head)
        x = noise(d, tokens, heads, PLAIN, bf16=True)
        return lambda: [ops.head_linear(x, weight)]

    stored = 6 * tokens * (heads * (PLAIN + ROPE) + row)
    yield f"rotary {tokens}, latent", lambda d: storing(d, tokens, heads)[0], stored, 0
    yield (
        f"attention {sequences} x {tokens // sequences} over {context}, latent",
        attending,
        2 * (slots * row + tokens * heads * (row + LATENT)),
        2 * heads * (row + LATENT) * int((positions + 1).sum()),
    )
    yield (
        f"absorb {tokens} x {heads} heads",
        absorbing,
        2 * heads * (LATENT * PLAIN + tokens * (LATENT + PLAIN)),
        2 * tokens * heads * LATENT * PLAIN,
    )
