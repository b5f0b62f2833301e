"""The choice of replicas with seeded inputs."""

from collections.abc import Callable

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops


def choosing_replicas(
    tokens: int, top_k: int, experts: int
) -> Callable[[ops.Device], Callable[[], list[Tensor]]]:
    """Ranks have nine slots. The first experts, which are the hottest, have two copies."""
    ranks, rng = -(-experts // 8), np.random.default_rng(0)
    picks = (experts * rng.random((tokens, top_k)) ** 2).astype(np.int64)
    table = np.full((2, experts), -1, np.int32)
    table.ravel()[: 9 * ranks] = rng.permutation(9 * ranks)
    arrays = picks, table.T.copy(), (table >= 0).sum(0, np.int32)

    def prepare(device: ops.Device) -> Callable[[], list[Tensor]]:
        ids, slots, copies = (device.fetch(ops.share_array(array)) for array in arrays)

        def call() -> list[Tensor]:
            counts = ops.count_picks(ids, experts).reshape([1, experts])
            return [
                ops.choose_replicas(ids, counts, slots, copies, 0, 9, tokens <= 16, ranks=ranks)
            ]

        return call

    return prepare
