"""From the settings and config.json to one rank's layers, whose weights are still to be loaded."""

import hashlib

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.eplb.orders import Start
from fastdeploy_rocm.eplb.rank_experts import RankExperts
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.quantization import Quantization
from fastdeploy_rocm.model_executor.models import read_family

# In a server a prompt's chunk holds up every stream, so by default it lasts about a second or less.
SERVING_TOKENS_ON_CPU, SERVING_TOKENS_ON_GPU = 256, 4096


def for_serving(config: EngineConfig, is_gpu: bool) -> EngineConfig:
    if "max_num_batched_tokens" in config.model_fields_set:
        return config
    tokens = SERVING_TOKENS_ON_GPU if is_gpu else SERVING_TOKENS_ON_CPU
    return config.revalidated(max_num_batched_tokens=max(tokens, 2 * config.max_num_seqs))


def build(
    settings: EngineConfig, checkpoint: Checkpoint, groups: Groups, start: Start | None = None
) -> tuple[CausalLM, LoadPlan]:
    quantization = Quantization.of(checkpoint, settings.quantization)
    config, family = read_family(checkpoint)
    groups.config.require_fit(config.shape)
    digest = hashlib.sha256(config.model_dump_json().encode()).hexdigest()[:12]
    groups.require_agreement("the digest of their config.json", digest)
    groups.require_agreement("their quantization", str(quantization))
    groups.require_agreement("the model's commit", checkpoint.folder.name * checkpoint.on_hub)
    if groups.config.num_max_dispatch_tokens_per_rank is None:
        tokens = config.num_max_dispatch_tokens_per_rank
        groups.config = groups.config.revalidated(num_max_dispatch_tokens_per_rank=tokens)
    balanced = None
    if groups.config.enable_eplb and (moe := config.moe):
        balanced = RankExperts(groups, config.num_hidden_layers, moe.experts, moe.n_group, start)
    plan = LoadPlan(groups, balanced, quantization)
    return family(plan, config), plan
