"""FastDeploy's and vLLM's settings that this server does not have, and what it does with them."""

from collections.abc import Callable, Mapping
from typing import Any

_INTERNAL = "one host needs no ports, and several meet at master_port"
_CHUNKED = "prompts are always read in chunks of max_num_batched_tokens"
_SWAP = "preempted requests are recomputed"
_ALWAYS = "that is always so"
_DISAGGREGATION = "prefill/decode disaggregation"

NO_JOB = {
    "engine_worker_queue_port": _INTERNAL,
    "cache_queue_port": _INTERNAL,
    "pd_comm_port": _INTERNAL,
    "rdma_comm_ports": _INTERNAL,
    "controller_port": "there is no controller",
    "workers": "one HTTP process serves all requests",
    "trust_remote_code": "a checkpoint's code is never run",
    "disable_log_requests": "requests are never logged",
    "disable_log_stats": "statistics are at /metrics alone",
    "disable_uvicorn_access_log": "requests are never logged",
    "enable_log_requests": "requests are never logged",
    "uvicorn_log_level": "only failures are logged",
    "tokenizer_mode": "the model's files decide",
    "chat_template_content_format": "text parts are always joined",
    "enable_logprob": "log-probabilities are always available",
    "enable_auto_tool_choice": _ALWAYS,
    "enable_chunked_prefill": _CHUNKED,
    "max_num_partial_prefills": _CHUNKED,
    "max_long_partial_prefills": _CHUNKED,
    "long_prefill_token_threshold": _CHUNKED,
    "kv_cache_ratio": "prefill and decode share all blocks",
    "swap_space": _SWAP,
    "guided_decoding_backend": "llguidance is always available",
    "guided_decoding_disable_any_whitespace": _ALWAYS,
    "load_choices": "there is one loader",
    "use_warmup": "graphs are captured at load",
    "graph_optimization_config": "decode steps replay as graphs unless enforce_eager is set",
    "disable_custom_all_reduce": "sums are always made in the order of the ranks",
    "lm_head_fp32": "logits are always fp32",
    "cache_transfer_protocol": "the cache is never transferred",
}

# The feature, and the values that do not ask for it.
MISSING: dict[str, tuple[str, tuple[str, ...]]] = {
    "local_data_parallel_id": ("a server for each replica, where one serves all", ("0",)),
    "pipeline_parallel_size": ("pipeline parallelism", ("1",)),
    "splitwise_role": (_DISAGGREGATION, ("mixed",)),
    "router": (_DISAGGREGATION, ()),
    "scheduler_name": (_DISAGGREGATION, ("local",)),
    "speculative_config": ("speculative decoding", ()),
    "kv_cache_dtype": ("a quantised KV cache", ("auto", "bfloat16")),
    "generation_config": ("sampling defaults other than the model's", ("auto",)),
    "enable_mm": ("multimodal input", ()),
    "dynamic_load_weight": ("reloading of weights", ()),
    "tool_parser_plugin": ("loading of parser plugins", ()),
    "logprobs_mode": ("another kind of log-probability", ("raw_logprobs",)),
}
_OFF = ("none", "false", "", "{}")

SWITCHES = {
    name for name in (*NO_JOB, *MISSING) if name.startswith(("enable_", "disable_", "trust_"))
} | {"lm_head_fp32", "dynamic_load_weight"}
SHORT_FLAGS = {
    "pipeline_parallel_size": "-pp",
}


def without_peer_settings(
    settings: Mapping[str, Any], notify: Callable[[str], None]
) -> dict[str, Any]:
    """Raises ValueError for a setting that asks for a missing feature."""
    for name, (feature, neutral) in MISSING.items():
        if str(settings.get(name)).strip().lower() not in (*neutral, *_OFF):
            raise ValueError(
                f"--{name.replace('_', '-')} asks for {feature}, which is not supported"
            )
    for name in (name for name in settings if name in NO_JOB):
        notify(f"--{name.replace('_', '-')} has no effect: {NO_JOB[name]}")
    return {name: value for name, value in settings.items() if name not in NO_JOB | MISSING}
