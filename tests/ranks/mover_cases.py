"""Transfers on their own, for weights of several shapes and types."""

import numpy as np
from numpy.testing import assert_array_equal

from fastdeploy_rocm import distributed
from fastdeploy_rocm.eplb.mover import Transfer, new_buffers
from fastdeploy_rocm.model_executor import ops

SLOTS = 3


def every_kind_of_move():
    group, rng = distributed.init().ep, np.random.default_rng(0)
    kinds = ((5, 3, 7), np.int16), ((1,), np.float32), ((40_000,), np.uint8)
    experts = [rng.integers(200, size=(7, *shape)).astype(dtype) for shape, dtype in kinds]
    own, old = slice(group.rank * SLOTS, (group.rank + 1) * SLOTS), [0, 1, 2, 3, 4, 5, 6, 0, 3]
    weights = [ops.share_array(each[old][own].copy()) for each in experts]
    buffers = new_buffers(weights)
    swap, cycle = [3, 1, 2, 0, 4, 5, 6, 0, 3], [3, 6, 2, 0, 1, 5, 4, 0, 3]
    shuffles = [rng.permutation([*range(7), *rng.integers(7, size=2)]).tolist() for _ in range(20)]
    for new in (swap, cycle, *shuffles):
        transfer = Transfer(group, weights, buffers, old, new)
        while set(states := group.gather_arrays(np.array(transfer.poll(), "S8"))) != {b"arrived"}:
            transfer.begin(int(b"sending" not in states))
        for held, each in zip(weights, experts, strict=True):
            assert_array_equal(held.numpy(), each[old][own])
        transfer.switch()
        for held, each in zip(weights, experts, strict=True):
            assert_array_equal(held.numpy(), each[new][own])
        old = new
