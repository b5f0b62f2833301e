"""Under AFD, an FFN that every token goes to: a dense MLP, or shared experts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.deep_ep.exact import on_device
from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.model_executor import ops

from .moe.line import Line

if TYPE_CHECKING:
    from .mlp import Ffns


class RemoteFfn:
    """Each FFN rank has the whole FFN, and the tokens are dealt among them with weight 1."""

    def __init__(self, groups: Groups, hidden: int) -> None:
        self._groups = groups
        self._lines = [Line(groups, 1, hidden, 1, False) for _ in range(groups.config.stages)]
        self._tables: list[tuple[Tensor, Tensor]] = []  # outgrown ones stay, for the graphs

    def _picks(self, tokens: int) -> tuple[Tensor, Tensor]:
        group, ranks = self._groups.ep, self._groups.config.ep_size
        if not self._tables or self._tables[-1][0].shape[0] < tokens:
            ids = (group.rank + np.arange(2 * tokens + 1))[:, None] % ranks
            self._tables.append(
                (on_device(group, ids, np.int64), on_device(group, np.ones(ids.shape), np.float32))
            )
        ids, ones = (
            each[:tokens] if tokens else ops.new_rows(each, 0) for each in self._tables[-1]
        )
        return ids, ones

    def start(self, ffn: "Ffns", x: Tensor, layout: TokenLayout) -> Callable[[], Tensor]:
        return self._lines[layout.stage.index].start(ffn, x, self._picks(x.shape[0]), layout)
