"""The least time in which this machine could run a step."""

from fastdeploy_rocm.engine.core import Core
from fastdeploy_rocm.worker.facts import Work


class Machine:
    """The best arithmetic rate and read bandwidth seen so far. Shared machines drift."""

    def __init__(self, core: Core) -> None:
        self._core, self.facts = core, core.facts
        self.flops = self.bandwidth = 0.0

    def measure(self) -> None:
        rates = self._core.measure_rates()
        self.flops = max(self.flops, rates.flops)
        self.bandwidth = max(self.bandwidth, rates.bandwidth)

    def __str__(self) -> str:
        return (
            f"Machine: {self.facts.hardware}, peak {self.flops / 1e9:.0f} "
            f"GFLOP/s, read bandwidth {self.bandwidth / 1e9:.1f} GB/s"
        )

    def least_seconds(self, work: Work) -> float:
        return max(work.flops / self.flops, work.bytes_read / self.bandwidth)
