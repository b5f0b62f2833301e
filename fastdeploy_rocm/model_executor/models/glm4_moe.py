"""GLM-4.5: leading dense layers, then sigmoid-routed experts beside shared ones."""

from functools import partial
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig, MoeSpec, Size
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts, GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.builder import MoeBuilder
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part


class Glm4MoeConfig(DecoderConfig):
    may_rotate_in_part = True

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: Size = 131072
    moe_intermediate_size: Size
    n_routed_experts: Count
    n_shared_experts: int = Field(default=1, ge=0, le=1 << 10)
    num_experts_per_tok: Count = 8
    first_k_dense_replace: NonNegativeInt = 1
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    num_nextn_predict_layers: int = Field(default=1, ge=0, le=1 << 10)
    use_qk_norm: bool = False

    @model_validator(mode="before")
    @classmethod
    def _rotates_half(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"partial_rotary_factor": 0.5} | values

    @property
    def moe(self) -> MoeSpec:
        return MoeSpec(
            self.hidden_size,
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            "noaux_tc",
            self.n_group,
            self.topk_group,
            self.routed_scaling_factor,
            self.norm_topk_prob,
        )


class Glm4MoeForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: Glm4MoeConfig) -> None:
        moe, width = MoeBuilder(plan, config.moe), config.moe_intermediate_size
        ffn = partial(FfnParts.under, hidden=config.hidden_size)

        def blocks(index: int, layer: str) -> tuple[Attention, FusedMoE | GatedMLP]:
            attention = Attention(
                plan, f"{layer}.self_attn", config, output_bias=False, qk_norm=config.use_qk_norm
            )
            mlp = f"{layer}.mlp"
            if index < config.first_k_dense_replace:
                return attention, GatedMLP(plan, ffn(mlp, width=config.intermediate_size))
            shared = config.n_shared_experts * width
            return attention, moe.layer(
                index,
                f"{mlp}.gate",
                lambda expert: ffn(f"{mlp}.experts.{expert}", width=width),
                Part(f"{mlp}.gate.e_score_correction_bias", (config.n_routed_experts,)),
                ffn(f"{mlp}.shared_experts", width=shared) if shared else None,
            )

        super().__init__(plan, config, blocks)
        for index in range(config.num_nextn_predict_layers):  # which only speculation would use
            plan.ignore(f"model.layers.{config.num_hidden_layers + index}.")
