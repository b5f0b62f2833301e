"""The ways in which a layer's tokens meet its experts."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from fastdeploy_rocm.distributed import Group, Groups
from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.eplb.rank_experts import RankExperts
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.config import MoeSpec
from fastdeploy_rocm.model_executor.layers.remote import RemoteFfn
from fastdeploy_rocm.model_executor.ops.exchange import localize

from .line import Line
from .moe import FusedMoE, select_experts


def _with_shared(routed: Tensor, shared: Tensor | None) -> Tensor:
    return routed if shared is None else ops.sum_parts(routed, 1, shared)


class Gathered:
    """Each rank of the group runs what it holds on all of the group's tokens, and they sum.

    A rank holds whole experts, its `slots`, or else a slice of each. One rank is such a group too.
    """

    def __init__(self, group: Group, slots: range | None) -> None:
        self.group, self._slots = group, slots

    def __call__(self, layer: FusedMoE, x: Tensor, gate_out: Tensor, layout: TokenLayout) -> Tensor:
        picks = select_experts(layer, gate_out, layer.top_k, layout.live)
        x, ids, weights = (layout.gather(each, self.group) for each in (x, *picks))
        if self._slots is None:
            rows = layer.experts.run(x, ids)
        else:
            ids = localize(ids, self._slots)
            rows = layer.experts.run(x, ids, sparsity=self.group.world_size)
        part = _with_shared(ops.moe_combine(rows, ids, weights), layer.run_shared(x))
        return layout.reduce(part, self.group)


class AllToAll:
    """Tokens go to their experts and each pick's row comes back, with one rank's bits."""

    def __init__(self, groups: Groups, spec: MoeSpec, balanced: RankExperts | None) -> None:
        config = groups.config
        self._chooser = balanced if balanced and balanced.solves else None
        slots = (spec.experts + config.redundant_experts(spec.experts)) // config.ep_size
        sizes = spec.top_k, spec.hidden, slots, config.enable_fp8_dispatch
        self._lines = [Line(groups, *sizes) for _ in range(config.stages)]

    def _route(
        self, layer: FusedMoE, gate_out: Tensor, layout: TokenLayout
    ) -> tuple[Tensor, Tensor]:
        line = self._lines[layout.stage.index]
        runner = line.prefill if layout.capacity is None else line.decoder
        ids, weights = runner.moe_select(layer, gate_out, layout.live)
        if self._chooser:
            ids = self._chooser.choose(layer.layer_idx, ids, layout.capacity)
        return ids, weights

    def __call__(self, layer: FusedMoE, x: Tensor, gate_out: Tensor, layout: TokenLayout) -> Tensor:
        shared: list[Tensor | None] = []
        compute, combine = self._lines[0].send(
            layer.experts,
            x,
            self._route(layer, gate_out, layout),
            layout.capacity,
            meanwhile=lambda: shared.append(layer.run_shared(x)),
        )
        return _with_shared(combine(compute()), shared[0])


class Disaggregated(AllToAll):
    """The same where only FFN ranks have experts, the shared ones too. They have no `gate_out`."""

    def __init__(
        self, groups: Groups, spec: MoeSpec, balanced: RankExperts | None, shared: RemoteFfn
    ) -> None:
        super().__init__(groups, spec, balanced)
        self._shared, kinds = shared, (paddle.int64, paddle.float32)
        self._no_picks = [groups.device.empty([0, spec.top_k], kind) for kind in kinds]

    def __call__(
        self, layer: FusedMoE, x: Tensor, gate_out: Tensor | None, layout: TokenLayout
    ) -> Callable[[], Tensor]:
        ids, weights = self._no_picks if gate_out is None else self._route(layer, gate_out, layout)
        routed = self._lines[layout.stage.index].start(layer.experts, x, (ids, weights), layout)
        if layer.shared_experts is None:
            return routed
        shared = self._shared.start(layer.shared_experts, x, layout)
        return lambda: _with_shared(routed(), shared())
