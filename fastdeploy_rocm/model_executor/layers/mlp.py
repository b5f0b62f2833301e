"""Gated FFNs: the dense one, and the weights of experts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from paddle import Tensor, nn

from fastdeploy_rocm.distributed import Group
from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part
from fastdeploy_rocm.parallel_config import share

from .linear import load_packed
from .norm import Normed
from .remote import RemoteFfn


class FfnParts(NamedTuple):
    gate: Part  # [width, H]
    up: Part  # [width, H]
    down: Part  # [H, width]

    @classmethod
    def under(cls, name: str, hidden: int, width: int) -> "FfnParts":
        return cls(
            Part(f"{name}.gate_proj.weight", (width, hidden)),
            Part(f"{name}.up_proj.weight", (width, hidden)),
            Part(f"{name}.down_proj.weight", (hidden, width)),
        )


class Ffns:
    """FFNs of one shape. Each rank of the group holds a slice of their width."""

    def __init__(self, plan: LoadPlan, ffns: Sequence[FfnParts], group: Group) -> None:
        self.count = len(ffns) if plan.groups.has_ffns else 0
        with plan.for_ffn():
            self._declare(plan, ffns if self.count else ffns[:1], group)

    def _declare(self, plan: LoadPlan, ffns: Sequence[FfnParts], group: Group) -> None:
        hidden, width = ffns[0].down.shape
        own = share(width, group.rank, group.world_size)
        self.whole_size = 3 * hidden * width  # of one
        gates, ups = ([ffn[i].with_rows(own) for ffn in ffns] for i in (0, 1))
        downs = [ffn.down.with_columns(own) for ffn in ffns]
        codings = (plan.coding(parts, "ffn") for parts in (gates + ups, downs))
        self.weights = weights = ops.PackedExperts(
            len(ffns), hidden, len(own), plan.device, *codings
        )
        for slot, (gate, up, down) in enumerate(zip(gates, ups, downs, strict=True)):
            load_packed(plan, [gate], partial(weights.write_gate, expert=slot), weights.gate_up)
            load_packed(plan, [up], partial(weights.write_up, expert=slot), weights.gate_up)
            load_packed(plan, [down], partial(weights.write_down, expert=slot), weights.down)

    def run(self, x: Tensor, ids: Tensor | None = None, sparsity: int = 0) -> Tensor:
        return ops.expert_ffn(x, ids, self.weights, sparsity)


class GatedMLP(nn.Layer):
    """One expert that every token goes to."""

    needs_fp32_input = False

    def __init__(self, plan: LoadPlan, parts: FfnParts) -> None:
        super().__init__()
        self.group = plan.groups.dense
        self.ffn, self.remote = Ffns(plan, [parts], self.group), None
        if plan.groups.config.afd_config:
            self.remote = plan.shared(RemoteFfn, plan.groups, parts.down.shape[0])

    def serve(self, nothing: Tensor, layout: TokenLayout) -> Callable[[], Tensor]:
        assert self.remote
        return self.remote.start(self.ffn, nothing, layout)

    def forward(self, x: Normed, layout: TokenLayout) -> Tensor | Callable[[], Tensor]:
        if self.remote:
            return self.remote.start(self.ffn, x.bf16, layout)
        return layout.reduce(self.ffn.run(layout.gather(x.bf16, self.group)), self.group)
