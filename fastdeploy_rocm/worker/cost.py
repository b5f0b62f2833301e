"""Counts a model's weights by what meets them, for the benchmarks' limits."""

from math import prod
from statistics import fmean

from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.linear import Linear
from fastdeploy_rocm.model_executor.layers.mla import Absorbed, LatentConfig
from fastdeploy_rocm.model_executor.layers.mlp import Ffns, GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.layers.vocabulary import Vocabulary

from .facts import ModelCost


def _size(layer: Linear | Vocabulary | Ffns) -> tuple[int, int]:
    """Weights and bytes, in all ranks' slices."""
    if isinstance(layer, Ffns):
        matrices = [layer.weights.gate_up, layer.weights.gate_up, layer.weights.down]
    else:
        matrices = [layer.weight]
    each = fmean(matrix.coding.bytes_per_weight for matrix in matrices)
    return layer.whole_size, round(layer.whole_size * each)


def _attention(model: CausalLM) -> tuple[int, int]:
    """Products for a query and a key, and bytes for a token. MLA counts in its absorbed form."""
    config = model.config
    if isinstance(config, LatentConfig):
        cached = config.kv_lora_rank + config.qk_rope_head_dim
        products = cached + config.kv_lora_rank
    else:
        cached, products = 2 * config.kv_heads * config.head_size, 2 * config.head_size
    layers = config.num_hidden_layers
    return layers * config.num_attention_heads * products, layers * 2 * cached


def cost_of(model: CausalLM) -> ModelCost:
    dense, expert, picks = [], (0, 0), 0
    for layer in model.layers.sublayers():
        if isinstance(layer, Linear):
            dense.append(_size(layer))
        elif isinstance(layer, Absorbed):
            dense.append((layer.whole_size, 2 * layer.whole_size))
        elif isinstance(layer, GatedMLP):
            dense.append(_size(layer.ffn))
        elif isinstance(layer, FusedMoE):
            dense.append((prod(layer.gate.shape), 2 * prod(layer.gate.shape)))
            if layer.shared_experts:
                dense.append(_size(layer.shared_experts))
            expert = _size(layer.experts)
            picks += layer.top_k
    (weights, size), head = map(sum, zip(*dense, strict=True)), _size(model.lm_head)
    return ModelCost(
        weights,
        head[0],
        expert[0],
        picks,
        size,
        head[1],
        expert[1],
        *_attention(model),
        len(model.layers),
    )
