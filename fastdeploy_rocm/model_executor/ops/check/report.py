"""The table that `fastdeploy check-device` prints."""

import time
from collections.abc import Callable, Sequence

from paddle import Tensor

from fastdeploy_rocm.host import format_bytes
from fastdeploy_rocm.model_executor import ops

from .cases import SIZES, Call, Case, cases, product_inputs
from .compare import largest_error
from .hipblas import HipBlas

# Copies of a case's inputs take turns, so that none is still in an MI300X's 256 MiB cache.
CYCLED_BYTES, MAX_COPIES = 768 << 20, 32
TIMED_SECONDS = 0.05


def _measure(
    gpu: ops.Device, case: Case, prepare: Callable[[ops.Device], Call], wanted: Sequence[Tensor]
) -> tuple[float, float, bool]:
    """Seconds for a call within a graph, its error, and whether that is tolerable."""
    copies = min(MAX_COPIES, -(-CYCLED_BYTES // case.bytes_moved))
    calls = [prepare(gpu) for _ in range(copies)]
    outputs = list(calls[0]())
    eager = largest_error(outputs, wanted, case.exact)

    def run_all() -> Tensor:
        for call in calls:
            outputs[:] = call()
        return outputs[0]

    graph, replays = gpu.graph_set().record(run_all), 1
    while True:
        gpu.synchronize()
        start = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        gpu.synchronize()
        if (seconds := time.perf_counter() - start) > TIMED_SECONDS:
            replayed = largest_error(outputs, wanted, case.exact)
            return seconds / replays / copies, max(eager[0], replayed[0]), eager[1] and replayed[1]
        replays *= 4


def _blas_column(
    gpu: ops.Device,
    blas: HipBlas,
    case: Case,
    shape: tuple[int, int, int],
    wanted: Sequence[Tensor],
) -> str:
    def prepare(device: ops.Device) -> Call:
        x, weight = product_inputs(device, *shape)
        return lambda: [blas.linear(x, weight)]

    try:
        seconds, _, agrees = _measure(gpu, case, prepare, wanted)
    except OSError:
        return "failed"
    return f"{seconds * 1e6:.1f}" if agrees else "differs"


def check_device(gpu: ops.Gpu, models: Sequence[str]) -> int:
    """Prints each op's error and speed as it is measured. Returns the number that are wrong."""
    print(f"rocm:{gpu.index}: {gpu}, {format_bytes(gpu.total_memory)}")
    try:
        blas = HipBlas(gpu)
    except OSError as fault:
        blas = None
        print(f"No comparison with hipBLAS: {fault}")
    wrong = 0
    if not gpu.can_replay:
        print("Graphs replay wrongly here, so models run without them.")
    with gpu.unverified():
        for model in models:
            print(f"\n{model:<44}{'error':>9}{'µs':>11}{'GB/s':>9}{'TFLOP/s':>9}{'hipBLAS µs':>12}")
            for case in cases(SIZES[model]):
                wanted = case.prepare(ops.cpu())()
                seconds, error, agrees = _measure(gpu, case, case.prepare, wanted)
                wrong += not agrees
                rate = f"{case.flops / seconds / 1e12:.1f}" if case.flops else ""
                theirs = (
                    _blas_column(gpu, blas, case, case.product, wanted)
                    if blas and case.product
                    else ""
                )
                row = (
                    f"{case.name:<44}{error:9.1e}{seconds * 1e6:11.1f}"
                    f"{case.bytes_moved / seconds / 1e9:9.0f}{rate:>9}{theirs:>12}"
                )
                print(row.rstrip() if agrees else f"{row}  WRONG", flush=True)
    return wrong
