"""The prompts that `bench serve` sends."""

import json
import math
import random
import sys
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.engine.tokenizer import Tokenizer

from .serve_settings import Dataset
from .workloads import text_prompts

# vLLM's choice of conversations, so that results can be compared.
MIN_TOKENS, MAX_PROMPT_TOKENS, MAX_TOTAL_TOKENS = 4, 1024, 2048


@dataclass(frozen=True)
class Sample:
    prompt: str | list[int]
    output_len: int


def draw_samples(dataset: Dataset, model: str, as_text: bool) -> list[Sample]:
    """Without `as_text`, made-up prompts stay token ids, whose number the server cannot change."""
    try:
        tokenizer = Tokenizer(Checkpoint.open(dataset.tokenizer or model))
    except ValueError as error:
        raise ValueError(f"{error}; name the model's tokenizer with --tokenizer") from None
    rng, count = random.Random(dataset.seed), dataset.num_prompts
    if dataset.dataset_path:
        return _sharegpt(dataset.dataset_path, tokenizer, count, rng)

    def lengths(mean: int) -> list[int]:
        spread = math.floor(mean * dataset.random_range_ratio)
        return [rng.randint(mean - spread, mean + spread) for _ in range(count)]

    inputs, outputs = lengths(dataset.random_input_len), lengths(dataset.random_output_len)
    ordinary = [token for token in range(tokenizer.size) if token not in tokenizer.special_ids]
    prefix = rng.choices(ordinary, k=dataset.random_prefix_len)
    if dataset.name == "text":
        passages = text_prompts(tokenizer, count, max(inputs))
        bodies = (passage[:length] for passage, length in zip(passages, inputs, strict=True))
    else:
        bodies = (rng.choices(ordinary, k=length) for length in inputs)
    return [
        Sample(tokenizer.decode(prefix + body) if as_text else prefix + body, output_len)
        for body, output_len in zip(bodies, outputs, strict=True)
    ]


def _sharegpt(path: Path, tokenizer: Tokenizer, count: int, rng: random.Random) -> list[Sample]:
    """First questions, each with the length of its answer. They repeat if there are too few."""
    exchanges, samples = _read_exchanges(path), []
    rng.shuffle(exchanges)
    for question, answer in exchanges:
        asked, answered = (len(tokenizer.encode(text, False)) for text in (question, answer))
        in_range = MIN_TOKENS <= asked <= MAX_PROMPT_TOKENS
        if in_range and MIN_TOKENS <= answered <= MAX_TOTAL_TOKENS - asked:
            samples.append(Sample(question, answered))
            if len(samples) == count:
                return samples
    if not samples:
        raise ValueError(
            f"{path} has no conversation with a question of {MIN_TOKENS} to {MAX_PROMPT_TOKENS} "
            f"tokens and an answer of {MIN_TOKENS} or more, within {MAX_TOTAL_TOKENS} together"
        )
    _note(f"{path} has only {len(samples)} usable conversations, so prompts repeat")
    return list(islice(cycle(samples), count))


def _read_exchanges(path: Path) -> list[tuple[str, str]]:
    try:
        entries = json.loads(path.read_bytes())  # from bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    exchanges = list(filter(None, map(_exchange, entries))) if isinstance(entries, list) else []
    if not exchanges:
        shape = '[{"conversations": [{"value": QUESTION}, {"value": ANSWER}]}]'
        raise ValueError(f"{path} is not in ShareGPT's form, {shape}")
    if skipped := len(entries) - len(exchanges):
        _note(f"skipped {skipped} entries of {path} that lack a question and an answer")
    return exchanges


def _exchange(entry: Any) -> tuple[str, str] | None:
    try:
        question, answer = (turn["value"] for turn in entry["conversations"][:2])
        str.encode(question + answer)  # JSON can hold half of a surrogate pair
    except (TypeError, KeyError, ValueError):
        return None
    return question, answer


def _note(text: str) -> None:
    print(f"fastdeploy: {text}", file=sys.stderr)
