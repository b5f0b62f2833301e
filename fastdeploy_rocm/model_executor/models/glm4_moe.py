"""GLM-4.5: leading dense layers, then sigmoid-routed experts beside shared ones."""

from typing import ClassVar

from pydantic import PositiveFloat

from fastdeploy_rocm.model_executor.layers.attention import Attention
from fastdeploy_rocm.model_executor.layers.config import Size
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .shared_experts import SharedExpertsConfig, SharedExpertsLM


class Glm4MoeConfig(SharedExpertsConfig):
    may_rotate_in_part = True
    rope_defaults: ClassVar[dict[str, float]] = {"partial_rotary_factor": 0.5}

    rms_norm_eps: PositiveFloat = 1e-5
    max_position_embeddings: Size = 131072
    use_qk_norm: bool = False


class Glm4MoeForCausalLM(SharedExpertsLM):
    def __init__(self, plan: LoadPlan, config: Glm4MoeConfig) -> None:
        def attention(name: str) -> Attention:
            return Attention(plan, name, config, output_bias=False, qk_norm=config.use_qk_norm)

        super().__init__(plan, config, attention)
