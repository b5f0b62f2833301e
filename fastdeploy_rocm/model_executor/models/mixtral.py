"""Mixtral: softmax-routed experts in every layer."""

from typing import ClassVar

from pydantic import PositiveFloat

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig, MoeSpec, Size
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts
from fastdeploy_rocm.model_executor.layers.moe.builder import MoeBuilder
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part


class MixtralConfig(DecoderConfig):
    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 1e6}

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: Size = 131072
    num_key_value_heads: Count | None = 8
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    sliding_window: Size | None = None

    @property
    def window(self) -> int | None:
        return self.sliding_window

    @property
    def moe(self) -> MoeSpec:
        experts, top_k = self.num_local_experts, self.num_experts_per_tok
        return MoeSpec(self.hidden_size, experts, top_k, self.intermediate_size)


class MixtralForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: MixtralConfig) -> None:
        moe = MoeBuilder(plan, config.moe)
        hidden, width = config.hidden_size, config.intermediate_size

        def blocks(index: int, layer: str) -> tuple[Attention, FusedMoE]:
            name = f"{layer}.block_sparse_moe"

            def expert(number: int) -> FfnParts:
                return FfnParts(
                    Part(f"{name}.experts.{number}.w1.weight", (width, hidden)),
                    Part(f"{name}.experts.{number}.w3.weight", (width, hidden)),
                    Part(f"{name}.experts.{number}.w2.weight", (hidden, width)),
                )

            attention = Attention(plan, f"{layer}.self_attn", config)
            return attention, moe.layer(index, f"{name}.gate", expert)

        super().__init__(plan, config, blocks)
