"""What DeepSeek and GLM share: leading dense layers, then routed experts beside shared ones."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from paddle import nn
from pydantic import Field, NonNegativeInt

from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig, MoeSpec, Size
from fastdeploy_rocm.model_executor.layers.decoder import AnyAttention, CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts, GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.builder import MoeBuilder
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part

Few = Annotated[int, Field(ge=0, le=1 << 10)]


class SharedExpertsConfig(DecoderConfig):
    moe_intermediate_size: Size
    n_routed_experts: Count
    n_shared_experts: Few = 1
    num_experts_per_tok: Count = 8
    first_k_dense_replace: NonNegativeInt = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: Few = 1

    @property
    def routing(self) -> tuple[str, int, int]:
        """MoeSpec's method, groups and groups kept."""
        return "noaux_tc", self.n_group or 1, self.topk_group or 1

    @property
    def moe(self) -> MoeSpec:
        return MoeSpec(
            self.hidden_size,
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            *self.routing,
            self.routed_scaling_factor,
            self.norm_topk_prob,
        )


class SharedExpertsLM(CausalLM):
    """`attention` makes a layer's attention from its name in the checkpoint."""

    def __init__(
        self, plan: LoadPlan, config: SharedExpertsConfig, attention: Callable[[str], AnyAttention]
    ) -> None:
        spec = config.moe
        moe, shared = MoeBuilder(plan, spec), config.n_shared_experts * spec.width
        ffn = partial(FfnParts.under, hidden=config.hidden_size)

        def blocks(index: int, layer: str) -> tuple[AnyAttention, nn.Layer]:
            attend, mlp = attention(f"{layer}.self_attn"), f"{layer}.mlp"
            if index < config.first_k_dense_replace:
                return attend, GatedMLP(plan, ffn(mlp, width=config.intermediate_size))
            bias = Part(f"{mlp}.gate.e_score_correction_bias", (spec.experts,))
            return attend, moe.layer(
                index,
                f"{mlp}.gate",
                lambda expert: ffn(f"{mlp}.experts.{expert}", width=spec.width),
                bias if spec.topk_method == "noaux_tc" else None,
                ffn(f"{mlp}.shared_experts", width=shared) if shared else None,
            )

        super().__init__(plan, config, blocks)
        for index in range(config.num_nextn_predict_layers):  # which only speculation would use
            plan.ignore(f"model.layers.{config.num_hidden_layers + index}.")
