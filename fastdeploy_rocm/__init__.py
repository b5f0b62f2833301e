"""Mixture-of-Experts inference on PaddlePaddle."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from fastdeploy_rocm.engine.grammar import GuidedDecodingParams
    from fastdeploy_rocm.engine.sampling_params import SamplingParams
    from fastdeploy_rocm.entrypoints.llm import LLM

__all__ = ["LLM", "GuidedDecodingParams", "SamplingParams", "__version__"]

_MODULES = {
    "GuidedDecodingParams": "engine.grammar",
    "LLM": "entrypoints.llm",
    "SamplingParams": "engine.sampling_params",
}


def __getattr__(name: str) -> Any:
    # Imported on demand, so that the ops do not load the engine and `--help` loads neither.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
