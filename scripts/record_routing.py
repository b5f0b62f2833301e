"""Records the experts that a model picks for each token of some text, for `fastdeploy eplb`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.engine.core import LocalCore
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE, select_experts


def record(llm: LLM, prompts: list[list[int]]) -> NDArray[Any]:
    """Expert ids [MoE layers, tokens, K]. Hooks see every token only without graphs or a cache."""
    assert isinstance(llm.core, LocalCore)
    layers = [each for each in llm.core.runner.model.sublayers() if isinstance(each, FusedMoE)]
    if not layers:
        raise SystemExit("the model has no MoE layers")
    picks: dict[FusedMoE, list[NDArray[Any]]] = {layer: [] for layer in layers}

    def note(layer: FusedMoE, inputs: Any) -> None:
        logits = ops.router_logits(inputs[0].fp32, layer.gate)
        picks[layer].append(ops.to_array(select_experts(layer, logits, layer.top_k)[0]))

    for layer in layers:
        layer.register_forward_pre_hook(note)
    # The last layer routes only the tokens whose logits are wanted.
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    for prompt in prompts:
        llm.generate(prompt, params, use_tqdm=False)
    ids = np.stack([np.concatenate(steps) for steps in picks.values()])
    return ids.astype(np.min_scalar_type(ids.max()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A UTF-8 file.")
    parser.add_argument("trace", type=Path, help="The .npz file to write.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=8192, help="The most to record.")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    arguments = parser.parse_args()
    text, length = arguments.text.read_text("utf-8"), arguments.prompt_tokens
    llm = LLM(arguments.model, enforce_eager=True, enable_prefix_caching=False)
    tokens = llm.tokenizer.encode(text)[: arguments.tokens] if llm.tokenizer else []
    if not tokens:
        raise SystemExit(f"{arguments.text} holds no text, or the model has no tokenizer")
    prompts = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    lengths = [len(prompt) for prompt in prompts]
    np.savez_compressed(arguments.trace, topk_ids=record(llm, prompts), seq_lens=lengths)
