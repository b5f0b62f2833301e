"""The rate at which `skinny_gemm` reads weights, over 800 MB of them so that no cache helps."""

import time

import numpy as np

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.probes import BandwidthProbe

SHAPES = [(2048, 1024), (4096, 4096), (2048, 7168)]  # N, K
ROWS = (1, 4, 16)
TOTAL_BYTES = 800_000_000


def measure(n: int, k: int) -> None:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((n, k), np.float32)
    plain = [ops.bf16_tensor(values) for _ in range(-(-TOTAL_BYTES // (2 * n * k)))]
    forms = {"packed": list(map(ops.pack_weight, plain)), "plain": plain}
    probe, bandwidth = BandwidthProbe(ops.cpu()), 0.0
    seconds = {(form, m): float("inf") for form in forms for m in ROWS}
    for _ in range(5):
        bandwidth = max(bandwidth, probe.bytes_per_second())
        for form, m in seconds:
            x = ops.bf16_tensor(values[:m])
            start = time.perf_counter()
            for weight in forms[form]:
                ops.skinny_gemm(x, weight)
            seconds[form, m] = min(seconds[form, m], (time.perf_counter() - start) / len(plain))

    print(f"N {n}, K {k}. {ops.cpu()}, read bandwidth {bandwidth / 1e9:.1f} GB/s")
    for form in forms:
        rates = (f"M {m}: {2 * n * k / seconds[form, m] / 1e9:5.1f} GB/s" for m in ROWS)
        print(f"  {form:8}", *rates, sep="  ")


if __name__ == "__main__":
    for shape in SHAPES:
        measure(*shape)
