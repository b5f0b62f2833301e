"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from typing import Literal

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import DecoderConfig
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.mlp import FfnParts, GatedMLP
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan


class LlamaConfig(DecoderConfig):
    mlp_bias: Literal[False] = False


class LlamaForCausalLM(CausalLM):
    def __init__(self, plan: LoadPlan, config: LlamaConfig) -> None:
        def blocks(_: int, layer: str) -> tuple[Attention, GatedMLP]:
            return (
                Attention(plan, f"{layer}.self_attn", config),
                GatedMLP(
                    plan,
                    FfnParts.under(f"{layer}.mlp", config.hidden_size, config.intermediate_size),
                ),
            )

        super().__init__(plan, config, blocks)
