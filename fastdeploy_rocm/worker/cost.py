"""Counts a model's weights by what meets them, for the benchmarks' limits."""

from math import prod

from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.linear import Linear
from fastdeploy_rocm.model_executor.layers.mla import Absorbed
from fastdeploy_rocm.model_executor.layers.mlp import GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE

from .facts import ModelCost


def cost_of(model: CausalLM) -> ModelCost:
    dense = expert = picks = 0
    for layer in model.layers.sublayers():
        if isinstance(layer, Linear | Absorbed):
            dense += layer.whole_size
        elif isinstance(layer, GatedMLP):
            dense += layer.ffn.whole_size
        elif isinstance(layer, FusedMoE):
            shared = layer.shared_experts
            dense += prod(layer.gate.shape) + (shared.whole_size if shared else 0)
            expert = layer.experts.whole_size
            picks += layer.top_k
    return ModelCost(dense, model.lm_head.whole_size, expert, picks)
