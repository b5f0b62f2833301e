"""Qwen3, dense and MoE: each head of queries and keys has an RMS norm."""

from functools import partial

from pydantic import AliasChoices, Field, NonNegativeInt

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig, MoeSpec, Size
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts, GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.builder import MoeBuilder
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan


class Qwen3Config(DecoderConfig):
    max_position_embeddings: Size = 32768
    head_dim: Count | None = 128
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sparse(self, layer: int) -> bool:
        return False


class Qwen3MoeConfig(Qwen3Config):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = 4
    moe_intermediate_size: Size
    num_experts: Count = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    @property
    def moe(self) -> MoeSpec:
        return MoeSpec(
            self.hidden_size,
            self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            "greedy" if self.norm_topk_prob else "group_limited_greedy",
            renormalize=self.norm_topk_prob,
        )

    def is_sparse(self, layer: int) -> bool:
        is_listed = layer in (self.mlp_only_layers or ())
        return not is_listed and (layer + 1) % self.decoder_sparse_step == 0


class Qwen3ForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: Qwen3Config) -> None:
        spec, ffn = config.moe, partial(FfnParts.under, hidden=config.hidden_size)
        moe = spec and MoeBuilder(plan, spec)

        def blocks(index: int, layer: str) -> tuple[Attention, FusedMoE | GatedMLP]:
            attention = Attention(plan, f"{layer}.self_attn", config, qk_norm=True)
            mlp = f"{layer}.mlp"
            if not (spec and moe and config.is_sparse(index)):
                return attention, GatedMLP(plan, ffn(mlp, width=config.intermediate_size))
            return attention, moe.layer(
                index, f"{mlp}.gate", lambda each: ffn(f"{mlp}.experts.{each}", width=spec.width)
            )

        super().__init__(plan, config, blocks)
