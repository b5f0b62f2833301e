"""The model families, by the architecture that config.json names."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.model_executor.layers.config import DecoderConfig
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .deepseek import DeepseekForCausalLM, DeepseekV2Config, DeepseekV3Config
from .ernie4_5 import ErnieConfig, ErnieForCausalLM, ErnieMoeConfig
from .glm4_moe import Glm4MoeConfig, Glm4MoeForCausalLM
from .granite_moe import GraniteMoeConfig, GraniteMoeForCausalLM
from .llama import LlamaConfig, LlamaForCausalLM
from .mixtral import MixtralConfig, MixtralForCausalLM
from .qwen3 import Qwen3Config, Qwen3ForCausalLM, Qwen3MoeConfig

FAMILIES: dict[str, tuple[type[DecoderConfig], Callable[[LoadPlan, Any], CausalLM]]] = {
    "DeepseekV2ForCausalLM": (DeepseekV2Config, DeepseekForCausalLM),
    "DeepseekV3ForCausalLM": (DeepseekV3Config, DeepseekForCausalLM),
    "Ernie4_5ForCausalLM": (ErnieConfig, ErnieForCausalLM),
    "Ernie4_5_ForCausalLM": (ErnieConfig, ErnieForCausalLM),
    "Ernie4_5_MoeForCausalLM": (ErnieMoeConfig, ErnieForCausalLM),
    "Glm4MoeForCausalLM": (Glm4MoeConfig, Glm4MoeForCausalLM),
    "GraniteMoeForCausalLM": (GraniteMoeConfig, GraniteMoeForCausalLM),
    "LlamaForCausalLM": (LlamaConfig, LlamaForCausalLM),
    "MixtralForCausalLM": (MixtralConfig, MixtralForCausalLM),
    "Qwen3ForCausalLM": (Qwen3Config, Qwen3ForCausalLM),
    "Qwen3MoeForCausalLM": (Qwen3MoeConfig, Qwen3ForCausalLM),
}


class _Identity(BaseModel):
    architectures: list[str] | None = None
    model_type: str | None = None


def read_family(
    checkpoint: Checkpoint,
) -> tuple[DecoderConfig, Callable[[LoadPlan, Any], CausalLM]]:
    """The checkpoint's config, and its model's class. Weights are zeros until a plan is run."""
    identity = checkpoint.read("config.json", _Identity)
    name = identity.architectures[0] if identity.architectures else identity.model_type
    if name not in FAMILIES:
        raise ValueError(
            f"'{checkpoint.name}' has the unsupported architecture {name!r}; "
            f"config.json's architectures must name one of {', '.join(FAMILIES)}"
        )
    config_class, model_class = FAMILIES[name]
    return checkpoint.read("config.json", config_class), model_class
