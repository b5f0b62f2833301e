"""DeepSeek V2, and V3 with R1: latent attention, and routing within the best groups of experts."""

from functools import partial
from typing import Literal

from pydantic import NonNegativeInt

from fastdeploy_rocm.model_executor.layers.config import Count, Size
from fastdeploy_rocm.model_executor.layers.mla import LatentAttention, LatentConfig
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .shared_experts import Few, SharedExpertsConfig, SharedExpertsLM


class DeepseekConfig(LatentConfig, SharedExpertsConfig):
    moe_layer_freq: Literal[1] = 1
    mlp_bias: Literal[False] = False


class DeepseekV2Config(DeepseekConfig):
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    # No published model sets it, and DeepSeek's code and transformers disagree on what it does.
    norm_topk_prob: Literal[False] = False
    n_shared_experts: Few = 2
    first_k_dense_replace: NonNegativeInt = 0
    num_nextn_predict_layers: Few = 0

    @property
    def routing(self) -> tuple[str, int, int]:
        # This family's "greedy" scales its weights and does not normalise them, unlike MoeSpec's.
        groups = (1, 1) if self.topk_method == "greedy" else super().routing[1:]
        return "group_limited_greedy", *groups


class DeepseekV3Config(DeepseekConfig):
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    max_position_embeddings: Size = 4096
    first_k_dense_replace: NonNegativeInt = 3
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: float = 2.5


class DeepseekForCausalLM(SharedExpertsLM):
    def __init__(self, plan: LoadPlan, config: DeepseekConfig) -> None:
        super().__init__(plan, config, partial(LatentAttention, plan, config=config))
