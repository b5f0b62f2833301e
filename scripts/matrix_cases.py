"""The models, layouts and workloads that bench_matrix.py times."""

from dataclasses import dataclass, field
from typing import Any

from compare_http import SCHEMA
from fastdeploy_rocm import GuidedDecodingParams
from fastdeploy_rocm.model_executor import ops

MOE, DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
# For dummy weights: 4 layers of DeepSeek-V2-Lite, with the query LoRA that peers then need.
MLA = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "topk_method": "greedy",
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@dataclass(frozen=True)
class Case:
    sequences: int
    prompt: int
    new: int
    phases: tuple[str, ...] = ("decode",)
    note: str = ""
    sampling: dict[str, Any] = field(default_factory=dict)

    def name(self, phase: str) -> str:
        return f"{phase} {self.sequences} x {self.prompt} {self.note}".strip()


@dataclass(frozen=True)
class Setup:
    name: str
    model: str | dict[str, Any]  # a name, or a config.json
    cases: list[Case]
    settings: dict[str, Any] = field(default_factory=dict)
    isa: str | None = None


BOTH = "prefill", "decode"
PREFILL = Case(1, 512, 1, ("prefill",))
USUAL = [PREFILL, Case(1, 64, 32), Case(16, 16, 16)]
LONG = Case(1, 4000, 16, BOTH)
SAMPLING: dict[str, dict[str, Any]] = {
    "top_p": {"temperature": 1, "top_p": 0.9},
    "top_k, penalty": {"temperature": 1, "top_k": 50, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": 20},
    "schema": {"guided_decoding": GuidedDecodingParams(json=SCHEMA)},
}
EP = {"data_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS: dict[str, dict[str, Any]] = {
    "EP 2": EP,
    "TP 2": {"tensor_parallel_size": 2},
    "EPLB 2": EP | {"enable_eplb": True, "num_redundant_experts": 2, "eplb_step_interval": 20},
    "AFD 1A1F": {"afd_config": {"num_attention_ranks": 1, "num_ffn_ranks": 1}},
}
SETUPS = [
    Setup(
        "moe",
        MOE,
        [
            *USUAL,
            *(Case(1, prompt, 1, ("prefill",)) for prompt in (16, 128)),
            LONG,
            Case(1, 16000, 16, BOTH),
            Case(8, 1000, 16),
            *(Case(sequences, 8, 8) for sequences in (4, 64, 256)),
            *(Case(16, 16, 16, note=name, sampling=each) for name, each in SAMPLING.items()),
        ],
    ),
    *(Setup(f"moe-{each}", MOE, USUAL, {"quantization": each}) for each in ("wint8", "wint4")),
    Setup("dense", DENSE, [*USUAL, LONG]),
    Setup("mla", MLA, [*USUAL, LONG]),
    Setup("mla-fp8", MLA | FP8, USUAL),
    *(
        Setup(f"moe-{isa}", MOE, [Case(1, 256, 16, BOTH), Case(16, 4, 6)], isa=isa)
        for isa in ops.supported_isas()[1:]
    ),
    *(Setup(f"moe {name}", MOE, [Case(16, 64, 16, BOTH)], each) for name, each in LAYOUTS.items()),
]
