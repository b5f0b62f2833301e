"""The perplexity of a text in each format, scored as llama.cpp's llama-perplexity scores it.

    python scripts/perplexity.py text.txt --chunks 12 --formats bf16 wint8 wint4

The text is cut into chunks of --context tokens, and the second half of each is scored. For formats
after the first, it also prints the change, with its standard error, and the mean absolute
difference of a token's log-probability.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdeploy_rocm import LLM, SamplingParams


def score(llm: LLM, text: str, context: int, count: int) -> NDArray[np.float64]:
    if llm.tokenizer is None:
        raise SystemExit("the model has no tokenizer")
    ids = llm.tokenizer.encode(text)
    chunks = [ids[i : i + context] for i in range(0, len(ids) - context + 1, context)][:count]
    if not chunks:
        raise SystemExit(f"the text has {len(ids)} tokens, fewer than --context")
    outputs = llm.generate(chunks, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = []
    for chunk, output in zip(chunks, outputs, strict=True):
        rows = list(zip(chunk, output.prompt_logprobs or (), strict=True))[context // 2 + 1 :]
        logprobs += [row[token].logprob for token, row in rows if row]
    return np.array(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    formats = ["bf16", "wint8", "wint4"]
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=12)
    arguments = parser.parse_args()

    text, first = arguments.text.read_text("utf-8"), None
    for name in arguments.formats:
        start = time.perf_counter()
        llm = LLM(arguments.model, quantization=None if name == "bf16" else name)
        line = f"{name:6}{llm.core.facts.weight_bytes / 1e9:.2f} GB"
        line += f" in {time.perf_counter() - start:.1f} s"
        logprobs = score(llm, text, arguments.context, arguments.chunks)
        line += f", perplexity {np.exp(-logprobs.mean()):.4f} over {len(logprobs)} tokens"
        if first is None:
            first = logprobs
        else:
            loss = first - logprobs
            line += f", {np.expm1(loss.mean()):+.2%} ± {loss.std() / len(loss) ** 0.5:.2%}"
            line += f", difference {np.abs(loss).mean():.4f}"
        print(line, flush=True)
        del llm


if __name__ == "__main__":
    main()
