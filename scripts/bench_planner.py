"""The planner's time, balance and moves, beside DeepSeek's if the path of its eplb.py is given.

That one needs torch. Balance is the mean rank's load over the busiest's, with even splits.
"""

import argparse
import runpy
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from fastdeploy_rocm.eplb import rebalance_experts
from fastdeploy_rocm.eplb.placement import Array, balancedness, rank_loads

LAYERS, EXPERTS, SLOTS, RANKS = 58, 256, 288, 32
Planner = Callable[[Array, int, int, Array | None], Array]
"""(load, groups, nodes, current) -> slot table."""


def ours(load: Array, groups: int, nodes: int, current: Array | None) -> Array:
    return rebalance_experts(load, SLOTS, groups, nodes, RANKS, current)[0]


def deepseek(path: str) -> Planner:
    import torch

    plan = runpy.run_path(path)["rebalance_experts"]
    return lambda load, groups, nodes, _: plan(torch.from_numpy(load), SLOTS, groups, nodes, RANKS)[
        0
    ].numpy()


def loads(rng: np.random.Generator) -> dict[str, Array]:
    zipf = np.tile(1 / np.arange(1, EXPERTS + 1), (LAYERS, 1))
    return {
        "uniform": rng.uniform(0, 1000, zipf.shape),
        "log-normal": 1000 * rng.lognormal(0, 1, zipf.shape),
        "Zipf": 1e5 * rng.permuted(zipf, axis=1),
    }


def timed(call: Callable[[], Array], rounds: int) -> tuple[Array, float]:
    """The result, and the least processor time in ms."""
    times = []
    for _ in range(rounds):
        start = time.thread_time()
        table = call()
        times.append(1e3 * (time.thread_time() - start))
    return table, min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepseek", metavar="EPLB.PY")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    planners: dict[str, Planner] = {"ours": ours}
    if arguments.deepseek:
        planners["DeepSeek"] = deepseek(arguments.deepseek)
    rng = np.random.default_rng(0)
    print(f"{'':45}{'ms':>7}{'balance':>9}   after 5% noise: ms  balance  moved")
    for kind, load in loads(rng).items():
        noisy = load * rng.normal(1, 0.05, load.shape)
        for groups, nodes in ((1, 1), (8, 4)):
            for name, plan in planners.items():
                first, fresh = timed(partial(plan, load, groups, nodes, None), arguments.rounds)
                second, again = timed(partial(plan, noisy, groups, nodes, first), arguments.rounds)
                print(
                    f"{f'{kind}, {groups} groups on {nodes} nodes':35}{name:10}{fresh:7.1f}"
                    f"{balancedness(rank_loads(load, first, RANKS)):9.4f}{again:21.1f}"
                    f"{balancedness(rank_loads(noisy, second, RANKS)):9.4f}"
                    f"{(first != second).mean():7.1%}"
                )
