"""Prometheus metrics, under FastDeploy's names."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.messages import Progress
from fastdeploy_rocm.eplb.orders import Stats

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

_GAUGES = {
    "num_requests_running": "Completions that hold KV blocks.",
    "num_requests_waiting": "Completions in the queue.",
    "gpu_cache_usage_perc": "The share of KV blocks in use, from 0 to 1.",
    "batch_size": "Completions in the batch.",
    "max_batch_size": "max_num_seqs, times the replicas.",
    "available_batch_size": "Room for more completions in the batch.",
    "available_gpu_block_num": "KV blocks that no request holds, cached prefixes included.",
    "free_gpu_block_num": "KV blocks that no request holds, cached prefixes included.",
    "max_gpu_block_num": "All KV blocks.",
    "hit_req_rate": "The share of prompts that began with cached tokens.",
    "hit_token_rate": "The share of prompt tokens that were cached.",
    "gpu_hit_token_rate": "The share of prompt tokens that were cached.",
    "cpu_hit_token_rate": "Zero: there is no second tier of cache.",
    "first_token_latency": "The latest time to first token, in seconds.",
    "infer_latency": "The latest time between two tokens, in seconds.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts that were started.",
    "generation_tokens": "Tokens generated.",
    "request_success": "Prompts whose completions all finished.",
    "requests_number": "Prompts accepted.",
    "prefix_cache_token_num": "Prompt tokens found in the cache.",
    "prefix_gpu_cache_token_num": "Prompt tokens found in the cache.",
    "prefix_cpu_cache_token_num": "Zero: there is no second tier of cache.",
    "send_cache_failed_num": "Zero: the cache is never transferred.",
}
# By their fields in `eplb.orders.Stats`.
_EPLB_COUNTERS = {
    "rebalances": "Rounds of expert load balancing that have ended, with or without moves.",
    "moved_experts": "Slots that have received another expert.",
    "pause_seconds": "The time that steps have spent on moving experts.",
    "overdue_transfers": "Transfers of experts that went past transfer_timeout.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "time_per_output_token_seconds": "Between two tokens of a completion.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A prompt's tokens.",
    "request_generation_tokens": "The tokens of a prompt's completions.",
    "request_params_max_tokens": "The most tokens that a completion may have.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._gauges = {
            name: Gauge(f"fastdeploy:{name}", text, registry=registry)
            for name, text in _GAUGES.items()
        }
        self._counters = {
            name: Counter(f"fastdeploy:{name}", text, registry=registry)
            for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(
                f"fastdeploy:{name}",
                text,
                registry=registry,
                buckets=_SECONDS if name.endswith("seconds") else _TOKENS,
            )
            for name, text in _HISTOGRAMS.items()
        }
        self._blocks = self._batch = 1
        self._prompts = self._hits = self._tokens = self._cached = 0
        self._progress: Progress | None = None
        self._token_gap = 0.0
        self._eplb = Stats()
        self._busy: Gauge | None = None

    def describe(self, config: EngineConfig, blocks: int) -> None:
        blocks *= config.replicas
        self._blocks, self._batch = blocks, config.max_num_seqs * config.replicas
        self._progress = Progress([], [], [], 0, 0, blocks)
        names = ("block_size", "enable_prefix_caching", "gpu_memory_utilization")
        labels = {name: str(getattr(config, name)) for name in names} | {
            "total_block_num": str(blocks)
        }
        info = Gauge(
            "fastdeploy:cache_config_info",
            "The cache's settings.",
            list(labels),
            registry=self._registry,
        )
        info.labels(**labels).set(1)
        if config.afd_config:
            text = "The share of the latest steps in which a role's busiest rank worked."
            self._busy = Gauge("fastdeploy:afd_busy_share", text, ["role"], registry=self._registry)
        if config.enable_eplb:
            text = "In the latest step, the mean rank's picks over the busiest rank's."
            gauge = Gauge("fastdeploy:eplb_balancedness", text, registry=self._registry)
            gauge.set_function(lambda: self._eplb.balancedness)
            for name, text in _EPLB_COUNTERS.items():
                self._counters[name] = Counter(
                    f"fastdeploy:eplb_{name}", text, registry=self._registry
                )

    def progressed(self, progress: Progress) -> None:
        self._progress = progress
        if progress.eplb:
            before, self._eplb = self._eplb, progress.eplb
            for name in _EPLB_COUNTERS:
                if added := getattr(self._eplb, name) - getattr(before, name):
                    self._counters[name].inc(added)

    def accepted(self, max_tokens: int) -> None:
        self._counters["requests_number"].inc()
        self._histograms["request_params_max_tokens"].observe(max_tokens)

    def started(self, waited: float, tokens: int, cached: int) -> None:
        self._histograms["request_queue_time_seconds"].observe(waited)
        self._histograms["request_prompt_tokens"].observe(tokens)
        self._counters["prompt_tokens"].inc(tokens)
        for name in ("prefix_cache_token_num", "prefix_gpu_cache_token_num"):
            self._counters[name].inc(cached)
        self._prompts, self._hits = self._prompts + 1, self._hits + (cached > 0)
        self._tokens, self._cached = self._tokens + tokens, self._cached + cached

    def first_token(self, since_arrival: float, since_start: float) -> None:
        self._histograms["time_to_first_token_seconds"].observe(since_arrival)
        self._histograms["request_prefill_time_seconds"].observe(since_start)
        self._gauges["first_token_latency"].set(since_arrival)

    def token(self, since_last: float | None) -> None:
        self._counters["generation_tokens"].inc()
        if since_last is not None:
            self._token_gap = since_last
            self._histograms["time_per_output_token_seconds"].observe(since_last)

    def finished(
        self, since_arrival: float, since_start: float, since_first: float, tokens: int
    ) -> None:
        self._counters["request_success"].inc()
        self._histograms["e2e_request_latency_seconds"].observe(since_arrival)
        self._histograms["request_inference_time_seconds"].observe(since_start)
        self._histograms["request_decode_time_seconds"].observe(since_first)
        self._histograms["request_generation_tokens"].observe(tokens)

    def render(self) -> bytes:
        if state := self._progress:
            if self._busy and state.roles:
                self._busy.labels("attention").set(state.roles.attention_share)
                self._busy.labels("ffn").set(state.roles.ffn_share)
            token_rate = self._cached / max(1, self._tokens)
            for name, value in {
                "num_requests_running": state.running,
                "num_requests_waiting": state.waiting,
                "gpu_cache_usage_perc": 1 - state.free_blocks / self._blocks,
                "batch_size": state.running,
                "max_batch_size": self._batch,
                "available_batch_size": self._batch - state.running,
                "available_gpu_block_num": state.free_blocks,
                "free_gpu_block_num": state.free_blocks,
                "max_gpu_block_num": self._blocks,
                "hit_req_rate": self._hits / max(1, self._prompts),
                "hit_token_rate": token_rate,
                "gpu_hit_token_rate": token_rate,
                "infer_latency": self._token_gap,
            }.items():
                self._gauges[name].set(value)
        return generate_latest(self._registry)
