"""Regenerates tests/data from transformers in fp32. Needs torch and transformers.

python scripts/make_goldens.py [tiny] [real]
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from tiny_families import family_configs

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"

REAL_MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
STEPS = 48
DATE = "January 02, 2025"  # Granite's template prints today's
QUESTIONS = [
    "Why are MoE models fast?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 217 km in 3.5 hours. What is its average speed? Show the steps.",
    "Explique pourquoi le ciel est bleu.",
    "Wie funktioniert eine Wärmepumpe? Erkläre es ausführlich.",
    "¿Qué debería visitar en un fin de semana en Sevilla?",
    "请介绍一下长城的历史。",
    "日本の四季について教えてください。🌸",
    "Расскажи, как работает электромотор.",
    "ما هي فوائد القراءة؟",
]
LONG_PROMPTS = (700, 2000, 4000)
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Forecast for a city <°C> & wind",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CHATS: list[dict[str, Any]] = [
    *({"messages": [{"role": "user", "content": question}]} for question in QUESTIONS),
    {
        "messages": [
            {"role": "system", "content": "Answer in one line."},
            {"role": "user", "content": "  Two\nlines, {{ braces }} and 12345.\n"},
            {"role": "assistant", "content": "Noted."},
            {"role": "user", "content": "Go on."},
        ]
    },
    {"messages": [{"role": "user", "content": "Is it raining in Oslo?"}], "tools": [TOOL]},
]

# Sizes that are not multiples of any tile, and a vocabulary of bytes and a few special tokens.
TINY_SHAPE = {
    "vocab_size": 261,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 256,
}
TINY_TOKENS = 600


def write(path: Path, content: dict[str, Any]) -> None:
    header = {"version": 1, "transformers": transformers.__version__}
    path.write_text(json.dumps(header | content, ensure_ascii=False, separators=(",", ":")) + "\n")


def rounded(values: Any) -> list[float]:
    return [round(value, 4) for value in values.tolist()]


def continue_greedily(model: Any, prompt: list[int]) -> dict[str, Any]:
    """Each step's best token, its log-probability, and its lead over the second best."""
    rows, cache, tokens = [], None, torch.tensor([prompt])
    for _ in range(STEPS):
        output = model(tokens, past_key_values=cache, logits_to_keep=1)
        rows.append(output.logits[0, -1].log_softmax(-1))
        cache, tokens = output.past_key_values, rows[-1].argmax().view(1, 1)
    best = torch.stack(rows).topk(2)
    return {
        "prompt": prompt,
        "tokens": best.indices[:, 0].tolist(),
        "logprobs": rounded(best.values[:, 0]),
        "leads": rounded(best.values[:, 0] - best.values[:, 1]),
    }


def make_real(key: str, name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def chat_ids(messages: list[Any], tools: list[Any] | None = None) -> list[int]:
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now().strftime.return_value = DATE
            encoded = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
        return encoded["input_ids"]

    chats = [chat | {"ids": chat_ids(**chat)} for chat in CHATS]
    sources = "fastdeploy_rocm/entrypoints/bench/text.txt", "LICENSE"
    long_text = tokenizer.encode("".join((ROOT / file).read_text("utf-8") for file in sources))
    prompts = [chat["ids"] for chat in chats] + [long_text[:length] for length in LONG_PROMPTS]
    cases = [continue_greedily(model, prompt) for prompt in prompts]
    write(DATA / f"{key}.json", {"model": name, "date": DATE, "chats": chats, "cases": cases})


def make_tiny(key: str, config: Any, dtype: Any, shard_size: str) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    biases = [(name, each) for name, each in model.named_buffers() if "correction_bias" in name]
    for name, weight in [*model.named_parameters(), *biases]:
        weight.normal_(*((1, 0.2) if "norm" in name else (0, 0.15)))
        weight.copy_(weight.bfloat16().to(dtype))
    tokens = torch.randint(256, (1, TINY_TOKENS))
    logprobs = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])

    folder = DATA / key
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write(
        folder / "golden.json", {"tokens": tokens[0].tolist(), "logprobs": rounded(logprobs[:, 0])}
    )


def make_tiny_deepseek() -> None:
    # Contexts of 128 tokens, stretched, and factors that change both the table and the softmax.
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
    common = {"intermediate_size": 43, "moe_intermediate_size": 11, "first_k_dense_replace": 1}
    # Its heads and experts can be shared out among up to 8 ranks.
    v3 = transformers.DeepseekV3Config(
        **TINY_SHAPE | common | {"num_hidden_layers": 3},
        num_attention_heads=8,
        num_key_value_heads=8,
        q_lora_rank=20,
        kv_lora_rank=24,
        qk_nope_head_dim=8,
        qk_rope_head_dim=16,
        v_head_dim=12,
        attention_bias=True,
        n_routed_experts=16,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=1.5,
        rope_parameters=yarn | {"rope_theta": 1e3, "mscale": 1.0, "mscale_all_dim": 0.6},
    )
    make_tiny("tiny_deepseek_v3", v3, torch.bfloat16, "1GB")
    v2 = transformers.DeepseekV2Config(
        **TINY_SHAPE | common,
        num_attention_heads=2,
        q_lora_rank=None,
        kv_lora_rank=72,
        qk_nope_head_dim=24,
        qk_rope_head_dim=8,
        v_head_dim=20,
        rms_norm_eps=0.05,
        n_routed_experts=12,
        num_experts_per_tok=3,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.0,
        rope_parameters=yarn | {"rope_theta": 1e2, "beta_fast": 1.5, "beta_slow": 0.1},
    )
    make_tiny("tiny_deepseek_v2", v2, torch.bfloat16, "1GB")


def make_tiny_models() -> None:
    granite = transformers.GraniteMoeConfig(
        **TINY_SHAPE,
        intermediate_size=20,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_local_experts=6,
        num_experts_per_tok=3,
        tie_word_embeddings=True,
        attention_multiplier=0.2,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=1.5,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    make_tiny("tiny_granite_moe", granite, torch.bfloat16, "1GB")
    llama = transformers.LlamaConfig(
        **TINY_SHAPE,
        intermediate_size=51,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        attention_bias=True,
        tie_word_embeddings=False,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 1e6,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    )
    make_tiny("tiny_llama", llama, torch.float16, "100KB")
    # Its heads and experts can be shared out among up to 8 ranks.
    glm = transformers.Glm4MoeConfig(
        **TINY_SHAPE | {"num_hidden_layers": 3},
        intermediate_size=43,
        moe_intermediate_size=11,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=16,
        attention_bias=True,
        n_routed_experts=16,
        n_shared_experts=2,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=1.5,
        first_k_dense_replace=1,
    )
    make_tiny("tiny_glm4_moe", glm, torch.bfloat16, "1GB")
    for key, config in family_configs(TINY_SHAPE).items():
        make_tiny(key, config, torch.bfloat16, "1GB")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    wanted = sys.argv[1:] or ["tiny", "real"]
    if "tiny" in wanted:
        make_tiny_models()
        make_tiny_deepseek()
    if "real" in wanted:
        for key, name in REAL_MODELS.items():
            make_real(key, name)
