"""The two ways in which a layer's tokens meet its experts."""

from typing import Any

from paddle import Tensor

from fastdeploy_rocm.distributed import Group, Groups
from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.eplb.rank_experts import RankExperts
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.config import MoeSpec
from fastdeploy_rocm.model_executor.ops.exchange import localize

from .ep import EPDecoderRunner, EPPrefillRunner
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
        config, group = groups.config, groups.ep
        self._chooser = balanced if balanced and balanced.solves else None
        self._ranks, self._use_fp8 = group.world_size, config.enable_fp8_dispatch
        sizes = spec.top_k, spec.hidden, spec.experts, "mixed", config.low_latency_tokens
        place: dict[str, Any] = {
            "ep_size": group.world_size,
            "ep_rank": group.rank,
            "ep_group": group,
            "redundant_experts_num": balanced.redundant if balanced else 0,
        }
        self.prefill = EPPrefillRunner(*sizes, **place)
        two_stage = config.use_internode_ll_two_stage
        self.decoder = EPDecoderRunner(*sizes, **place, use_internode_ll_two_stage=two_stage)

    def __call__(self, layer: FusedMoE, x: Tensor, gate_out: Tensor, layout: TokenLayout) -> Tensor:
        runner = self.prefill if layout.capacity is None else self.decoder
        ids, weights = runner.moe_select(layer, gate_out, layout.live)
        if self._chooser:
            ids = self._chooser.choose(layer.layer_idx, ids, layout.capacity)
        if layout.capacity is None:
            return _with_shared(self._prefill(layer, x, ids, weights), layer.run_shared(x))

        shared = []
        arrived, local_ids, handle = self.decoder.dispatch(
            x,
            ids,
            weights,
            use_fp8=self._use_fp8,
            meanwhile=lambda: shared.append(layer.run_shared(x)),
            capacity=layout.capacity,
            by_expert=False,
        )
        # This rank's own tokens wait for the others', so that each expert is read once.
        rows = layer.experts.run(self._in_bf16(arrived), local_ids, sparsity=self._ranks)
        return _with_shared(self.decoder.combine(rows, ids, weights, handle), shared[0])

    def _prefill(self, layer: FusedMoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        values, scales = ops.quantize_fp8(x) if self._use_fp8 else (x, None)
        arrived, *_, handle, _ = self.prefill.dispatch(values, ids, weights, x_scale_tensor=scales)
        tokens, experts = handle.pick_tensors()
        rows = layer.experts.run(ops.take_rows(self._in_bf16(arrived), tokens), experts)
        return self.prefill.combine(rows, handle, None)[0]

    def _in_bf16(self, rows: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        return ops.dequantize_fp8(*rows) if self._use_fp8 else rows
