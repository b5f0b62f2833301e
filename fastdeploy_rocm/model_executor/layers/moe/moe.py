"""The MoE layer: route, run the chosen experts, and sum their rows in pick order."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from paddle import Tensor, nn

from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.config import MoeSpec
from fastdeploy_rocm.model_executor.layers.norm import Normed
from fastdeploy_rocm.model_executor.ops import get_moe_scores, gpu

if TYPE_CHECKING:
    from fastdeploy_rocm.model_executor.layers.mlp import Ffns

__all__ = ["FusedMoE", "get_moe_scores", "select_experts"]


def select_experts(
    layer: Any, gate_out: Tensor, top_k: int, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """fp32 [T, E] -> ids and weights [T, K], by the attributes that FastDeploy's layers have.

    With a `redundant_table_manger` the ids are slots. Rows that are negative in `live` get -1.
    """
    options: dict[str, Any] = {} if live is None else {"live": live}
    bias, manager = layer.gate_correction_bias, layer.redundant_table_manger
    if manager is not None:
        _, slots, counts, load = manager.get_ep_rank_to_expert_id_list_by_layer(layer.layer_idx)
        options |= {
            "expert_id_to_ep_rank_array": slots,
            "expert_in_rank_num_list": counts,
            "tokens_per_expert_stats_list": load,
            "redundant_ep_rank_num_plus_one": layer.fd_config.eplb_config.redundant_experts_num + 1,
        }
    if layer.topk_method == "noaux_tc":
        groups, renormalize = (layer.n_group, layer.topk_group), getattr(layer, "renormalize", True)
        _, weights, ids = get_moe_scores(
            gate_out,
            *groups,
            layer.top_k,
            layer.routed_scaling_factor,
            bias,
            renormalize,
            **options,
        )
        return ids, weights
    if layer.topk_method == "group_limited_greedy":
        rule = (
            layer.n_group,
            layer.topk_group,
            top_k,
            layer.renormalize,
            layer.routed_scaling_factor,
        )
        return ops.group_limited_topk(gate_out, *rule, **options)
    if manager is not None:
        return gpu.moe_redundant_topk_select(
            gating_logits=gate_out,
            bias=bias,
            moe_topk=top_k,
            apply_norm_weight=True,
            enable_softmax_top_k_fused=False,
            **options,
        )
    return gpu.moe_topk_select(gate_out, bias, top_k, True, False, **options)


class Exchange(Protocol):
    """Brings a layer's tokens and experts together: bf16 [T, H] and logits -> bf16 [T, H].

    Under AFD the result is a call that gives it, so that other work can come first.
    """

    def __call__(
        self, layer: "FusedMoE", x: Tensor, gate_out: Tensor, layout: TokenLayout
    ) -> Tensor | Callable[[], Tensor]: ...


class FusedMoE(nn.Layer):
    needs_fp32_input = True
    redundant_table_manger: Any = None
    fd_config: Any = None

    def __init__(
        self,
        spec: MoeSpec,
        layer_idx: int,
        gate: Tensor,
        bias: Tensor | None,
        experts: "Ffns",
        shared_experts: "Ffns | None",
        exchange: Exchange,
    ) -> None:
        super().__init__()
        self.spec, self.layer_idx, self.exchange = spec, layer_idx, exchange
        self.gate, self.gate_correction_bias = gate, bias
        self.experts, self.shared_experts = experts, shared_experts
        self.top_k = spec.top_k
        self.topk_method = spec.topk_method
        self.renormalize = spec.renormalize
        self.n_group, self.topk_group = spec.n_group, spec.topk_group
        self.routed_scaling_factor = spec.routed_scaling_factor

    def run_shared(self, x: Tensor) -> Tensor | None:
        return None if self.shared_experts is None else self.shared_experts.run(x)

    def serve(self, nothing: Tensor, layout: TokenLayout) -> Tensor | Callable[[], Tensor]:
        """On an FFN rank, which has no router."""
        return self.exchange(self, nothing, None, layout)

    def forward(self, x: Normed, layout: TokenLayout) -> Tensor | Callable[[], Tensor]:
        return self.exchange(self, x.bf16, ops.router_logits(x.fp32, self.gate), layout)
