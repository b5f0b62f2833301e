"""The model families, by the architecture that config.json names."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.model_executor.layers.config import DecoderConfig
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .glm4_moe import Glm4MoeConfig, Glm4MoeForCausalLM
from .granite_moe import GraniteMoeConfig, GraniteMoeForCausalLM
from .llama import LlamaConfig, LlamaForCausalLM

FAMILIES: dict[str, tuple[type[DecoderConfig], Callable[[LoadPlan, Any], CausalLM]]] = {
    "Glm4MoeForCausalLM": (Glm4MoeConfig, Glm4MoeForCausalLM),
    "GraniteMoeForCausalLM": (GraniteMoeConfig, GraniteMoeForCausalLM),
    "LlamaForCausalLM": (LlamaConfig, LlamaForCausalLM),
}


class _Identity(BaseModel):
    architectures: list[str] | None = None
    model_type: str | None = None
    quantization_config: dict[str, Any] | None = None


def read_family(
    checkpoint: Checkpoint,
) -> tuple[DecoderConfig, Callable[[LoadPlan, Any], CausalLM]]:
    """The checkpoint's config, and its model's class. Weights are zeros until a plan is run."""
    identity = checkpoint.read("config.json", _Identity)
    name = identity.architectures[0] if identity.architectures else identity.model_type
    if name not in FAMILIES:
        raise ValueError(
            f"'{checkpoint.name}' has the unsupported architecture {name!r}; "
            f"config.json's architectures must name {' or '.join(FAMILIES)}"
        )
    if identity.quantization_config:
        method = identity.quantization_config.get("quant_method", "an unnamed method")
        raise ValueError(f"'{checkpoint.name}' is quantised with {method}, which is not supported")
    config_class, model_class = FAMILIES[name]
    return checkpoint.read("config.json", config_class), model_class
