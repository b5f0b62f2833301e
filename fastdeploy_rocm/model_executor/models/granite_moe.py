"""IBM's Granite MoE: softmax-routed experts in every layer, and four scalar multipliers."""

from pydantic import PositiveFloat

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Count, DecoderConfig, MoeSpec
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts
from fastdeploy_rocm.model_executor.layers.moe.builder import MoeBuilder
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part


class GraniteMoeConfig(DecoderConfig):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    @property
    def moe(self) -> MoeSpec:
        experts, top_k = self.num_local_experts, self.num_experts_per_tok
        return MoeSpec(self.hidden_size, experts, top_k, self.intermediate_size)


class GraniteMoeForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: GraniteMoeConfig) -> None:
        count = config.num_local_experts
        hidden = config.hidden_size
        width = config.intermediate_size
        moe = MoeBuilder(plan, config.moe)

        def blocks(index: int, layer: str) -> tuple[Attention, FusedMoE]:
            name = f"{layer}.block_sparse_moe"

            def expert(matrix: int) -> FfnParts:
                both = Part(f"{name}.input_linear.weight", (count, 2 * width, hidden), matrix)
                down = Part(f"{name}.output_linear.weight", (count, hidden, width), matrix)
                return FfnParts(
                    both.with_rows(range(width)), both.with_rows(range(width, 2 * width)), down
                )

            attention = Attention(plan, f"{layer}.self_attn", config, config.attention_multiplier)
            return attention, moe.layer(index, f"{name}.router.layer", expert)

        super().__init__(
            plan,
            config,
            blocks,
            embedding_scale=config.embedding_multiplier,
            residual_scale=config.residual_multiplier,
            logits_scale=1 / config.logits_scaling,
        )
