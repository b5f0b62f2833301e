"""The figures of `fastdeploy eplb simulate` under several placements, as means over traces.

Each trace is a task of one model. In a switch of task, the placement made for one trace meets the
next one's tokens, and is then planned again from `current`. R is the number of ranks.
"""

import argparse
import timeit
from collections import defaultdict
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np

from fastdeploy_rocm.eplb import initial_placement, invert_placement, rebalance_experts
from fastdeploy_rocm.eplb.placement import Array
from fastdeploy_rocm.eplb.simulate import Steps, replay, split_trace, unbalanced
from fastdeploy_rocm.eplb.trace import read_trace
from fastdeploy_rocm.model_executor import ops


def compare(tasks: list[tuple[Array, Steps]], ranks: int) -> None:
    layers, experts = tasks[0][0].shape
    slots = experts + ranks

    def plan(load: Array, current: Array | None = None, picks: int | None = None) -> Array:
        return rebalance_experts(load, slots, 1, 1, ranks, current, decode_picks=picks)[0]

    initial, rows = initial_placement(layers, experts, slots, ranks), defaultdict(list)
    for index, (load, steps) in enumerate(tasks):
        stale = plan(tasks[index - 1][0], initial)
        rows["no balancing"].append((*astuple(unbalanced(steps, experts, ranks)), 0))
        for name, table, before in (
            ("initial placement", initial, initial),
            ("planned afresh", plan(load), initial),
            ("planned for decode", plan(load, picks=steps.decode[0, 0].size), initial),
            ("planned from the initial one", plan(load, initial), initial),
            ("switch of task, not yet planned", stale, stale),
            ("switch of task, planned again", plan(load, stale), stale),
        ):
            figures = astuple(replay(steps, table, experts, ranks))
            rows[name].append((*figures, (table != before).mean()))
    print(f"\n{f'{ranks} ranks':33}prefill  decode  moved")
    for name, results in rows.items():
        prefill, decode, moved = np.mean(results, 0)
        print(f"{name:33}{prefill:7.3f}{decode:8.2f}{moved:7.0%}")


def time_ops(tokens: int, decode: bool, experts: int = 256, ranks: int = 32) -> None:
    """One rank's two ops in a layer of DeepSeek-V3's size, replayed as a graph on the CPU."""
    rng = np.random.default_rng(0)
    load = rng.lognormal(0, 1, experts)
    picks = rng.choice(experts, (ranks, tokens, 8), p=load / load.sum())
    table = rebalance_experts([load], experts + ranks, 1, 1, ranks)[0]
    slots, copies = (ops.share_array(x[0]) for x in invert_placement(table, experts, ranks + 1))
    counts = np.array([np.bincount(own.ravel(), minlength=experts) for own in picks], np.int32)
    ids, total = ops.share_array(picks[-1]), ops.cpu().zeros([experts + ranks], np.int32)
    inputs = ids, ops.share_array(counts), slots, copies, ranks - 1, experts // ranks + 1
    for call in (
        partial(ops.count_picks, ids, experts),
        partial(ops.choose_replicas, *inputs, decode, total),
    ):
        graph = ops.cpu().graph_set().record(call)
        seconds = min(timeit.repeat(graph.run, number=100, repeat=30))
        print(f"{call.func.__name__}, {tokens} tokens on each rank: {seconds * 1e4:.1f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 16])
    arguments = parser.parse_args()
    time_ops(4, decode=True)
    time_ops(2048, decode=False)
    if tasks := [split_trace(read_trace(path), 2048, 16) for path in arguments.traces]:
        for ranks in arguments.ranks:
            compare(tasks, ranks)
