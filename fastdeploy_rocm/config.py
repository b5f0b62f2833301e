"""The engine's settings: the one definition behind keywords, flags and YAML files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field

from fastdeploy_rocm.parallel_config import ParallelConfig
from fastdeploy_rocm.validation import (
    Integer,
    NameOrPath,
    Real,
    Settings,
    from_json,
    refuse_unknown,
)

MAX_YAML_BYTES = 1 << 16


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _upper(value: object) -> object:
    return value.strip().upper() if isinstance(value, str) else value


def _method(value: object) -> object:
    return None if _lower(value) in ("none", "") else _lower(value)


class CompilationConfig(Settings):
    cudagraph_mode: Annotated[
        Literal["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"],
        BeforeValidator(_upper),
    ] = "FULL_DECODE_ONLY"
    """vLLM's names. All but NONE mean the same: whole decode steps replay as graphs."""


class MoEPhase:
    """Whether an MoE layer is in prefill or in decode. As in FastDeploy, only assignment checks."""

    def __init__(self, phase: str = "prefill") -> None:
        self._phase = phase

    @property
    def phase(self) -> str:
        return self._phase

    @phase.setter
    def phase(self, phase: str) -> None:
        if phase not in ("prefill", "decode"):
            raise ValueError(f"the phase must be 'prefill' or 'decode', not {phase!r}")
        self._phase = phase


class EngineConfig(ParallelConfig):
    model: NameOrPath
    """A Hugging Face Hub name, or a folder."""

    revision: NameOrPath | None = None
    """The model's branch, tag or commit on the Hub. Default: main."""

    tokenizer: NameOrPath | None = None
    """A Hub name or folder to take the tokenizer from. Default: the model's."""

    chat_template: NameOrPath | None = None
    """A Jinja template, or a file that holds one. Default: the tokenizer's."""

    dtype: Literal["auto", "bfloat16"] = "auto"
    """Both mean bfloat16: fp16 and fp32 checkpoints are converted."""

    quantization: Annotated[Literal["wint8", "wint4"] | None, BeforeValidator(_method)] = None
    """wint8 or wint4: round the weights while loading. A checkpoint's own quantisation wins."""

    load_format: Annotated[Literal["auto", "safetensors", "dummy"], BeforeValidator(_lower)] = (
        "auto"
    )
    """dummy runs config.json on random weights, for benchmarks."""

    device: Annotated[Literal["auto", "cpu", "rocm"], BeforeValidator(_lower)] = "auto"
    """cpu, rocm for an AMD GPU, or auto for a GPU if there is one."""

    gpu_memory_utilization: Real = Field(default=0.9, gt=0, le=1)
    """The share of a GPU's memory for weights, activations and KV cache."""

    max_model_len: Integer | None = Field(default=None, ge=2)
    """The most tokens of prompt and output together. Default: the model's, or what fits."""

    max_num_seqs: Integer = Field(default=64, ge=1, le=4096)
    """The most sequences that run at once; the others wait."""

    max_num_batched_tokens: Integer = Field(default=1024, ge=1, le=1 << 20)
    """The most tokens in one step; longer prompts are read in chunks."""

    block_size: Integer = Field(default=64, ge=1, le=1 << 20)
    """Tokens in a KV cache block. Multiples of 16 are fastest."""

    num_gpu_blocks_override: Integer | None = Field(default=None, ge=1)
    """KV cache blocks. Default: by gpu_memory_utilization, or within half of free host memory."""

    enable_prefix_caching: bool = True
    """Reuse the KV blocks of earlier prompts that begin alike."""

    enable_logprob: bool = False
    """Changes nothing: log-probabilities are always available."""

    enforce_eager: bool = False
    """Run each op as Python calls it, and replay no recorded steps."""

    compilation_config: Annotated[CompilationConfig | None, BeforeValidator(from_json)] = None
    """JSON. {"cudagraph_mode": "NONE"} is the same as enforce_eager."""

    num_threads: Integer | None = Field(default=None, ge=1, le=1024)
    """CPU threads of each rank. Default: the usable cores, shared out among a host's ranks."""

    @property
    def uses_graphs(self) -> bool:
        mode = self.compilation_config and self.compilation_config.cudagraph_mode
        return not self.enforce_eager and mode != "NONE"


class _SettingsLoader(yaml.SafeLoader):
    """Takes keys in any case, with dashes or underscores, and refuses one that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        settings: dict[str, Any] = {}
        for key, value in self.construct_pairs(node, deep):
            name = key.lower().replace("-", "_") if isinstance(key, str) else type(key).__name__
            if name in settings:
                raise ValueError(f"'{name}' is set twice")
            settings[name] = value
        return settings


def read_settings(path: Path, known: Iterable[str] = EngineConfig.model_fields) -> dict[str, Any]:
    """The keywords in a YAML file."""
    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    try:
        if len(content) > MAX_YAML_BYTES:
            raise ValueError(f"a settings file may hold at most {MAX_YAML_BYTES} bytes")
        settings = yaml.load(content, _SettingsLoader)
        if not isinstance(settings, dict | None):
            raise ValueError("expected lines of the form 'name: value'")
        refuse_unknown(settings or {}, known)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {str(error).splitlines()[0]}") from None
    return settings or {}
