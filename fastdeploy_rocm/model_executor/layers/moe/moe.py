"""The MoE layer: route, run the chosen experts, and sum their rows in pick order."""

from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.linear import fp32_weight
from fastdeploy_rocm.model_executor.layers.norm import Normed
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import StoredTensor, chunks


class Router(nn.Layer):
    """fp32 [T, H] -> ids and weights [T, K]: a softmax over each token's best K logits."""

    def __init__(self, plan: LoadPlan, name: str, experts: int, hidden: int, top_k: int) -> None:
        super().__init__()
        self.weight = fp32_weight(plan, {f"{name}.weight": (experts, hidden)})
        self.top_k = top_k

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.moe_topk_select(ops.router_logits(x, self.weight), None, self.top_k, True)


class StackedExperts(nn.Layer):
    """Experts stored as two tensors: [E, 2 width, H] with the gate first, and [E, H, width]."""

    def __init__(
        self, plan: LoadPlan, gate_up: str, down: str, count: int, hidden: int, width: int
    ) -> None:
        super().__init__()
        self.weights = ops.PackedExperts(count, hidden, width, plan.device)
        shapes = {gate_up: (count, 2 * width, hidden), down: (count, hidden, width)}
        plan.expect(dict(shapes), self._load)

    def _load(self, tensors: list[StoredTensor]) -> None:
        weights, width = self.weights, self.weights.width
        for first, stack in chunks(tensors[:1]):
            for expert, rows in enumerate(stack, first):
                weights.write_gate(ops.bf16_tensor(rows[:width]), expert=expert)
                weights.write_up(ops.bf16_tensor(rows[width:]), expert=expert)
        for first, stack in chunks(tensors[1:]):
            for expert, rows in enumerate(stack, first):
                weights.write_down(ops.bf16_tensor(rows), expert=expert)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return ops.expert_ffn(x, ids, self.weights)


class FusedMoE(nn.Layer):
    needs_fp32_input = True

    def __init__(self, router: Router, experts: StackedExperts) -> None:
        super().__init__()
        self.router, self.experts = router, experts

    def forward(self, x: Normed) -> Tensor:
        ids, weights = self.router(x.fp32)
        return ops.moe_combine(self.experts(x.bf16, ids), ids, weights)
