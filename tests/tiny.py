"""Helpers around the tiny checkpoints in data/, which transformers wrote."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from fastdeploy_rocm import SamplingParams

DATA = Path(__file__).parent / "data"
TINY_MODELS = ["tiny_granite_moe", "tiny_llama", "tiny_glm4_moe"]
VOCAB, EOS = 261, 256
TEMPLATE = (
    "{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
)


def write_bpe(folder, vocab, decoder, pre_tokenizer=None, special=(), **model):
    """A tokenizer.json without merges, in the form in which checkpoints have it."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": index, "content": text, "special": True, **flags}
        for index, text in enumerate(special, len(vocab))
    ]
    content = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor"]) | {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], **model},
    }
    (folder / "tokenizer.json").write_text(json.dumps(content))


def write_byte_tokenizer(folder):
    """Token i is byte i, so any character outside ASCII spans several tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {
        chr(256 + i): b for i, b in enumerate(others)
    }
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    write_bpe(folder, vocab, step, step, ["<|end|>", "<|role|>"])
    config = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in remove}))


def edit_tensors(folder, change):
    """Calls change(tensors) on each of a checkpoint's files."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: array.copy() for name, array in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)


def score(llm, token_ids):
    """The log-probability of each token after the first."""
    output = llm.generate(token_ids, SamplingParams(max_tokens=1, prompt_logprobs=0))[0]
    return [
        row[token].logprob
        for row, token in zip(output.prompt_logprobs[1:], token_ids[1:], strict=True)
    ]


def golden_errors(llm, folder, tokens=None):
    """At each position, the distance from transformers' log-probability."""
    golden = json.loads((folder / "golden.json").read_text())
    found = score(llm, golden["tokens"][:tokens])
    return np.abs(np.subtract(found, golden["logprobs"][: len(found)]))


def bits(output):
    """Everything in an output that must not depend on how it was computed."""
    return output.choices, output.prompt_logprobs


def interrupt_after(llm, steps):
    """Raises KeyboardInterrupt once, in the middle of the step that follows that many."""
    passes = iter(range(steps))

    def interrupt(*_):
        if next(passes, None) is None:
            hook.remove()
            raise KeyboardInterrupt

    hook = llm.core.runner.model.layers[0].register_forward_post_hook(interrupt)


def make_fp8(folder, block=(128, 128), plain=(), dequantised=False, **settings):
    """Turns the projections, but those named `plain`, into FP8 blocks, or into what those mean."""
    rng = np.random.default_rng(0)

    def change(tensors):
        for name in sorted(tensors):
            if not name.endswith(("_proj.weight", "_linear.weight", "_mqa.weight")):
                continue
            *stack, n, k = tensors[name].shape
            scales = rng.uniform(1, 8, (*stack, -(-n // block[0]), -(-k // block[1])))
            scales = np.float32(scales * float(np.abs(tensors[name]).max()) / 400)
            each = scales.repeat(block[0], -2).repeat(block[1], -1)[..., :n, :k]
            codes = (tensors[name] / each).astype(ml_dtypes.float8_e4m3fn)
            if dequantised or any(word in name for word in plain):
                tensors[name] = codes.astype(np.float32) * each
            else:
                tensors[name], tensors[f"{name}_scale_inv"] = codes, scales

    edit_tensors(folder, change)
    if not dequantised:
        config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block} | settings
        edit_json(folder / "config.json", quantization_config=config)
    return folder
