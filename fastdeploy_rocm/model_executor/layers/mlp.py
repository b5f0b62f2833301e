"""The dense gated FFN."""

from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .linear import load_packed
from .norm import Normed


class GatedMLP(nn.Layer):
    """One expert that every token goes to."""

    needs_fp32_input = False

    def __init__(self, plan: LoadPlan, name: str, hidden: int, width: int) -> None:
        super().__init__()
        self.weights = weights = ops.PackedExperts(1, hidden, width, plan.device)
        load_packed(plan, {f"{name}.gate_proj.weight": (width, hidden)}, weights.write_gate)
        load_packed(plan, {f"{name}.up_proj.weight": (width, hidden)}, weights.write_up)
        load_packed(plan, {f"{name}.down_proj.weight": (hidden, width)}, weights.write_down)

    def forward(self, x: Normed) -> Tensor:
        return ops.expert_ffn(x.bf16, None, self.weights)
