"""Dispatch and combine at DeepEP's shape, beside a bare all-to-all of the bytes that they send.

mpiexec -n 2 python scripts/bench_exchange.py

A dispatch sends a token once to each rank that it picks, and a combine returns a row for each pick.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from mpi4py import MPI
from paddle import Tensor

from fastdeploy_rocm import distributed
from fastdeploy_rocm.distributed.deep_ep import Buffer
from fastdeploy_rocm.distributed.deep_ep.exact import holders
from fastdeploy_rocm.distributed.group import spans_of
from fastdeploy_rocm.model_executor import ops

TOKENS, HIDDEN, TOP_K, EXPERTS, ROUNDS = 128, 7168, 8, 256, 60

group = distributed.init().ep
device, size, buffer = group.device, group.world_size, Buffer(group)
slots, rng = EXPERTS // size, np.random.default_rng(group.rank)
picks = rng.permuted(np.tile(np.arange(slots * size), (TOKENS, 1)), axis=1)[:, :TOP_K]
x = device.fetch(ops.bf16_tensor(rng.standard_normal((TOKENS, HIDDEN))))
ids, weights = paddle.to_tensor(picks), paddle.to_tensor(rng.random((TOKENS, TOP_K), np.float32))


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    group.barrier()
    start = time.perf_counter()
    result = call()
    device.synchronize()
    return time.perf_counter() - start, result


def ones(*shape: int) -> Tensor:
    return device.fetch(ops.bf16_tensor(np.ones((*shape, HIDDEN), np.float16)))


def all_to_all(sent: list[int], received: list[int]) -> Callable[[], object]:
    """The transport's own, between buffers that exist."""
    if device.is_gpu:
        source, target = ones(sum(sent)), ones(sum(received))
        return lambda: group.send(source, spans_of(sent))(target, spans_of(received))
    buffers = [
        [np.ones(sum(rows) * HIDDEN, np.int16), [count * HIDDEN for count in rows]]
        for rows in (sent, received)
    ]
    return partial(MPI.COMM_WORLD.Alltoallv, *buffers)


tokens = group.gather_arrays(holders(picks, 0, slots, size).sum(0))
rows = group.gather_arrays(np.bincount(picks.ravel() // slots, minlength=size))
there = all_to_all(tokens[group.rank].tolist(), tokens[:, group.rank].tolist())
back = all_to_all(rows[:, group.rank].tolist(), rows[group.rank].tolist())
# What the experts would have computed, in each layout.
computed = ones(int(rows[:, group.rank].sum()))
by_token = ones(size * TOKENS * TOP_K)
by_expert = ones(slots, size * TOKENS)


def bare() -> tuple[float, float]:
    return timed(there)[0], timed(back)[0]


def normal() -> tuple[float, float]:
    def dispatch() -> Any:
        layout = buffer.get_dispatch_layout(ids, slots * size)
        return buffer.dispatch(x, None, layout[0], layout[1], layout[3], layout[2], ids, weights)

    seconds, result = timed(dispatch)
    return seconds, timed(lambda: buffer.combine(computed, result[4], per_pick=True))[0]


def low_latency(results: Tensor) -> tuple[float, float]:
    dispatch = partial(buffer.low_latency_dispatch, use_fp8=False, by_expert=results is by_expert)
    seconds, result = timed(lambda: dispatch(x, ids, None, TOKENS, slots * size))
    return seconds, timed(lambda: buffer.low_latency_combine(results, ids, weights, result[2]))[0]


cases: dict[str, Callable[[], tuple[float, float]]] = {
    "bare all-to-all": bare,
    "normal": normal,
    "low latency": partial(low_latency, by_token),
    "low latency, [L, N M, H]": partial(low_latency, by_expert),
}
# In turn, so that a drifting machine treats all alike. A call lasts as long as its slowest rank.
times = np.array([[case() for case in cases.values()] for _ in range(ROUNDS)])
slowest = group.gather_arrays(times).max(0)[ROUNDS // 6 :]
if group.rank == 0:
    megabytes = [each[0].sum() * 2 * HIDDEN / 1e6 for each in (tokens, rows)]
    print(f"{size} ranks of {device}: {megabytes[0]:.1f} MB there, {megabytes[1]:.1f} MB back")
    print(f"{'median, in us':26}{'dispatch':>10}{'combine':>10}{'both / bare':>13}")
    for index, name in enumerate(cases):
        dispatch_us, combine_us = np.median(slowest[:, index], 0) * 1e6
        ratio = statistics.median(slowest[:, index].sum(1) / slowest[:, 0].sum(1))
        print(f"{name:26}{dispatch_us:10.0f}{combine_us:10.0f}{ratio:13.2f}")
