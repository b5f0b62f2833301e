"""Times MLA's attention on the CPU, as a share of its multiply-add rate.

python scripts/bench_latent_attention.py
"""

import timeit

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.probes import peak_flops

LATENT, ROPE, BLOCK, SLOTS = 512, 64, 64, 16384
LAYERS = 12  # together larger than the processor's caches
# Heads, sequences, queries in each, and context.
SHAPES = [
    (16, 1, 1, 256),
    (16, 1, 1, 1024),
    (16, 1, 1, 4096),
    (16, 16, 1, 1024),
    (16, 1, 128, 1024),
    (128, 1, 1, 4096),
]
rng = np.random.default_rng(0)


def floats(*shape: int) -> Tensor:
    return ops.share_array(rng.standard_normal(shape, np.float32))


def ints(values: np.ndarray) -> Tensor:
    return ops.share_array(values.astype(np.int32))


def measure(caches: list[Tensor], shape: tuple[int, int, int, int]) -> tuple[float, int]:
    """A layer's seconds and operations."""
    heads, sequences, queries, context = shape
    halves = [ops.bf16_tensor(rng.random((sequences * queries, heads, k))) for k in (LATENT, ROPE)]
    positions = np.tile(np.arange(context - queries, context), sequences)
    bounds, table = np.arange(sequences + 1), rng.permutation(SLOTS // BLOCK)
    at, starts, table_starts, blocks = map(
        ints, (positions, bounds * queries, bounds * context // BLOCK, table)
    )

    def run() -> None:
        for cache in caches:
            ops.latent_attention(
                halves[0], halves[1], cache, at, starts, table_starts, blocks, BLOCK, 0.1
            )

    operations = 2 * heads * (2 * LATENT + ROPE) * int((positions + 1).sum())
    return min(timeit.repeat(run, number=1)) / len(caches), operations


def main() -> None:
    cpu = ops.cpu()
    peak = max(peak_flops(cpu) for _ in range(5))
    print(f"{ops.isa()}, {ops.num_threads()} threads, {peak / 1e9:.0f} GFLOP/s")
    caches = [ops.new_latent_cache(SLOTS, LATENT, ROPE, cpu) for _ in range(LAYERS)]
    rows = floats(SLOTS, 8 + ROPE), floats(SLOTS, LATENT + ROPE), floats(LATENT)
    for cache in caches:
        ops.latent_cache(*rows, 1e-6, floats(SLOTS, ROPE), ints(np.arange(SLOTS)), cache, 1)
    for shape in SHAPES:
        seconds, operations = measure(caches, shape)
        name = "{} heads, {} x {} over {}".format(*shape)
        print(f"{name:<32}{seconds * 1e6:8.0f} µs{operations / seconds / peak:6.0%}")


if __name__ == "__main__":
    main()
