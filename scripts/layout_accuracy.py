"""Granite's mean log-probability error against transformers in fp32, under each layout of ranks."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_rocm import LLM, SamplingParams

EP = {"enable_expert_parallel": True}
TWO_BY_TWO = {"tensor_parallel_size": 2, "data_parallel_size": 2, **EP}
LAYOUTS: dict[str, dict[str, Any]] = {
    "TP 2": {"tensor_parallel_size": 2},
    "TP 4": {"tensor_parallel_size": 4},
    "TP 2 x DP 2, all2all": TWO_BY_TWO,
    "TP 2 x DP 2, reduce_scatter": TWO_BY_TWO | {"moe_comm": "reduce_scatter"},
    "TP 2 x DP 2, all_reduce, logits on 4": TWO_BY_TWO
    | {"moe_comm": "all_reduce", "logits_tp_size": 4},
    "DP 2, FP8 dispatch": {"data_parallel_size": 2, **EP, "enable_fp8_dispatch": True},
}

if __name__ == "__main__":
    golden = json.loads((Path(__file__).parents[1] / "tests/data/granite.json").read_text("utf-8"))
    cases, params = golden["cases"], SamplingParams(max_tokens=1, prompt_logprobs=0)
    for name, layout in LAYOUTS.items():
        with LLM(golden["model"], max_model_len=4096, max_num_seqs=4, **layout) as llm:
            outputs = llm.generate([case["prompt"] + case["tokens"] for case in cases], params)
        errors = [
            abs(row[token].logprob - logprob)
            for case, output in zip(cases, outputs, strict=True)
            for row, token, logprob in zip(
                (output.prompt_logprobs or [])[len(case["prompt"]) :],
                case["tokens"],
                case["logprobs"],
                strict=True,
            )
            if row
        ]
        print(f"{name:40}{np.mean(errors):.4f} over {len(errors)} steps", flush=True)
