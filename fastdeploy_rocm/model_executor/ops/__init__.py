"""The typed face of the custom ops.

In shapes, T counts tokens, H is the hidden size, E counts experts and K a token's picks.
"""

from .attention import new_kv_cache, paged_attention, rotary_cache, rotary_table
from .balance import choose_replicas, count_picks
from .device import Device, Gpu, cpu, current_device, device_of, find_gpu, open_device
from .fp8 import dequantize_fp8, quantize_fp8
from .graphs import Graph, GraphSet, on_host
from .latent import head_linear, latent_attention, latent_cache, new_latent_cache
from .library import isa, num_threads, set_isa, set_num_threads, supported_isas
from .linear import PackedWeight, embedding, linear, pack_weight, skinny_gemm
from .moe import PackedExperts, expert_ffn, moe_combine
from .peer_memory import HANDLE_BYTES, open_memory, share_memory
from .routing import (
    get_moe_scores,
    group_limited_topk,
    moe_redundant_topk_select,
    moe_topk_select,
    noaux_tc,
    noaux_tc_redundant,
    router_logits,
)
from .rows import add_rms_norm, join_columns, new_rows, sum_parts, take_rows
from .sampling import adjust_logits, sample, top_logprobs
from .tensors import bf16_tensor, share_array, to_array, upload

__all__ = [
    "HANDLE_BYTES",
    "Device",
    "Gpu",
    "Graph",
    "GraphSet",
    "PackedExperts",
    "PackedWeight",
    "add_rms_norm",
    "adjust_logits",
    "bf16_tensor",
    "choose_replicas",
    "count_picks",
    "cpu",
    "current_device",
    "dequantize_fp8",
    "device_of",
    "embedding",
    "expert_ffn",
    "find_gpu",
    "get_moe_scores",
    "group_limited_topk",
    "head_linear",
    "isa",
    "join_columns",
    "latent_attention",
    "latent_cache",
    "linear",
    "moe_combine",
    "moe_redundant_topk_select",
    "moe_topk_select",
    "new_kv_cache",
    "new_latent_cache",
    "new_rows",
    "noaux_tc",
    "noaux_tc_redundant",
    "num_threads",
    "on_host",
    "open_device",
    "open_memory",
    "pack_weight",
    "paged_attention",
    "quantize_fp8",
    "rotary_cache",
    "rotary_table",
    "router_logits",
    "sample",
    "set_isa",
    "set_num_threads",
    "share_array",
    "share_memory",
    "skinny_gemm",
    "sum_parts",
    "supported_isas",
    "take_rows",
    "to_array",
    "top_logprobs",
    "upload",
]
