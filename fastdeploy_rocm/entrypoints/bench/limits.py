"""The least time in which this machine could run a step.

Only weights count: attention's arithmetic and cache reads are taken to be free, so the limit is
generous, and the more so the longer the context.
"""

import math
from dataclasses import dataclass

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.linear import Linear
from fastdeploy_rocm.model_executor.layers.mlp import GatedMLP
from fastdeploy_rocm.model_executor.layers.moe.moe import FusedMoE
from fastdeploy_rocm.model_executor.ops import probes


@dataclass(frozen=True)
class Work:
    flops: int
    bytes_read: int


@dataclass(frozen=True)
class ModelCost:
    """Counts of weights."""

    dense: int  # that every token meets, before the head
    head: int
    expert: int  # in one routed expert
    picks: int  # routed experts that one token meets, in all layers

    @classmethod
    def of(cls, model: CausalLM) -> "ModelCost":
        dense = expert = picks = 0
        for layer in model.layers.sublayers():
            if isinstance(layer, Linear):
                dense += math.prod(layer.weight.shape)
            elif isinstance(layer, GatedMLP):
                dense += 3 * math.prod(layer.weights.down.shape)
            elif isinstance(layer, FusedMoE):
                dense += math.prod(layer.router.weight.shape)
                expert = 3 * math.prod(layer.experts.weights.down.shape)
                picks += layer.router.top_k
        return cls(dense, math.prod(model.lm_head.weight.shape), expert, picks)

    def step(self, tokens: int, sampled: int, experts_read: int) -> Work:
        products = tokens * (self.dense + self.picks * self.expert) + sampled * self.head
        weights = self.dense + experts_read * self.expert + (self.head if sampled else 0)
        return Work(2 * products, 2 * weights)


class Machine:
    """The best arithmetic rate and read bandwidth seen so far. Shared machines drift."""

    def __init__(self, device: ops.Device) -> None:
        self.device = device
        self.flops = self.bandwidth = 0.0
        self._memory = probes.BandwidthProbe(device)

    def measure(self) -> None:
        self.flops = max(self.flops, probes.peak_flops(self.device))
        self.bandwidth = max(self.bandwidth, self._memory.bytes_per_second())

    def __str__(self) -> str:
        return (
            f"Machine: {self.device}, peak {self.flops / 1e9:.0f} "
            f"GFLOP/s, read bandwidth {self.bandwidth / 1e9:.1f} GB/s"
        )

    def least_seconds(self, work: Work) -> float:
        return max(work.flops / self.flops, work.bytes_read / self.bandwidth)
