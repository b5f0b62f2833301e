"""ERNIE 4.5, dense and MoE: rotary on interleaved pairs, and softmax routing with a bias."""

from functools import partial
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig, MoeSpec, Size
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts, GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.builder import MoeBuilder
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.loader.paddle_layout import from_either_layout
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part


class ErnieConfig(DecoderConfig):
    masks_spare_logits: ClassVar[bool] = True
    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 5e5}

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: Size = 131072
    head_dim: Count | None = 128
    tie_word_embeddings: bool = True
    use_bias: Literal[False] | None = False


class ErnieMoeConfig(ErnieConfig):
    head_dim: Count | None = None
    moe_intermediate_size: Size
    moe_num_experts: Count
    moe_k: Count = 6
    # As in FastDeploy. transformers defaults to 2, but always writes the key.
    moe_num_shared_experts: int = Field(default=0, ge=0, le=1 << 10)
    moe_layer_start_index: NonNegativeInt = 1
    moe_layer_end_index: int = Field(default=-1, ge=-1)
    moe_layer_interval: Count = 1

    @property
    def moe(self) -> MoeSpec:
        experts, width = self.moe_num_experts, self.moe_intermediate_size
        return MoeSpec(self.hidden_size, experts, self.moe_k, width)

    def is_sparse(self, layer: int) -> bool:
        is_past = 0 <= self.moe_layer_end_index < layer
        is_due = (layer + 1) % self.moe_layer_interval == 0
        return layer >= self.moe_layer_start_index and is_due and not is_past


class ErnieForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: ErnieConfig) -> None:
        ffn = partial(FfnParts.under, hidden=config.hidden_size)
        moe = config.moe and MoeBuilder(plan, config.moe)

        def blocks(index: int, layer: str) -> tuple[Attention, FusedMoE | GatedMLP]:
            attention = Attention(plan, f"{layer}.self_attn", config, interleaved=True)
            mlp = f"{layer}.mlp"
            if not (moe and isinstance(config, ErnieMoeConfig) and config.is_sparse(index)):
                return attention, GatedMLP(plan, ffn(mlp, width=config.intermediate_size))
            width = config.moe_intermediate_size
            shared = config.moe_num_shared_experts * width
            return attention, moe.layer(
                index,
                f"{mlp}.gate",
                lambda expert: ffn(f"{mlp}.experts.{expert}", width=width),
                Part(f"{mlp}.moe_statics.e_score_correction_bias", (1, config.moe_num_experts), 0),
                ffn(f"{mlp}.shared_experts", width=shared) if shared else None,
            )

        super().__init__(plan, config, blocks)
        plan.view = from_either_layout
        plan.ignore("model.mtp_")  # which only speculation would use
