"""The residual stream and its RMS norm."""

from typing import NamedTuple

from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part

from .linear import fp32_weight


class Normed(NamedTuple):
    """All [T, H]."""

    residual: Tensor  # fp32
    bf16: Tensor
    fp32: Tensor  # for routers; empty unless asked for


class AddRMSNorm(nn.Layer):
    """Adds a layer's output, times `delta_scale`, to the residual, and normalises the sum."""

    def __init__(
        self, plan: LoadPlan, name: str, size: int, epsilon: float, delta_scale: float
    ) -> None:
        super().__init__()
        self.weight = fp32_weight(plan, [Part(f"{name}.weight", (size,))])
        self.epsilon, self.delta_scale = epsilon, delta_scale

    def forward(self, residual: Tensor, delta: Tensor | None, keep_fp32: bool = False) -> Normed:
        return Normed(
            *ops.add_rms_norm(
                residual, delta, self.weight, self.epsilon, self.delta_scale, keep_fp32
            )
        )
