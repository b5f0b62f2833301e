"""Carries tokens to the FFNs that they pick, on whichever ranks, and each pick's row back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from paddle import Tensor

from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.dp_utils import Stage, TokenLayout
from fastdeploy_rocm.model_executor import ops

from .ep import EPDecoderRunner, EPPrefillRunner

if TYPE_CHECKING:
    from fastdeploy_rocm.model_executor.layers.mlp import Ffns


class Line:
    """`slots` is the FFNs of each rank that has any. Those ranks come first in the EP group, so the
    others, the attention ranks of AFD, have slots that nothing picks."""

    def __init__(self, groups: Groups, top_k: int, hidden: int, slots: int, use_fp8: bool) -> None:
        config, group = groups.config, groups.ep
        self._group, self._use_fp8 = group, use_fp8
        self._sparsity = config.ep_size * group.world_size // config.attention_ranks
        sizes = top_k, hidden, slots * group.world_size, "mixed", config.low_latency_tokens
        place: dict[str, Any] = {
            "ep_size": group.world_size,
            "ep_rank": group.rank,
            "ep_group": group,
        }
        self.prefill = EPPrefillRunner(*sizes, **place)
        two_stage = config.use_internode_ll_two_stage
        self.decoder = EPDecoderRunner(*sizes, **place, use_internode_ll_two_stage=two_stage)

    def _run(self, ffns: "Ffns", rows: Any, ids: Tensor, tokens: Tensor | None = None) -> Tensor:
        x = ops.dequantize_fp8(*rows) if self._use_fp8 else rows
        if not ffns.count:
            return ops.new_rows(x, 0)
        if tokens is None:
            return ffns.run(x, ids, self._sparsity)
        return ffns.run(ops.take_rows(x, tokens), ids)

    def send(
        self,
        ffns: "Ffns",
        x: Tensor,
        picks: tuple[Tensor, Tensor],
        capacity: int | None,
        meanwhile: Callable[[], None],
    ) -> tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """Delivers the tokens. Returns the step that runs this rank's FFNs, and the one that
        returns their rows and gives this rank's weighted sums."""
        if capacity is None:
            values, scales = ops.quantize_fp8(x) if self._use_fp8 else (x, None)
            rows, *_, route, _ = self.prefill.dispatch(values, *picks, x_scale_tensor=scales)
            meanwhile()
            tokens, experts = route.pick_tensors()
            return (
                lambda: self._run(ffns, rows, experts, tokens),
                lambda done: self.prefill.combine(done, route, None)[0],
            )
        # This rank's own tokens wait for the others', so that each expert is read once. Running
        # them meanwhile is slower, even with 128 tokens.
        rows, ids, handle = self.decoder.dispatch(
            x,
            *picks,
            use_fp8=self._use_fp8,
            meanwhile=meanwhile,
            capacity=capacity,
            by_expert=False,
        )
        return lambda: self._run(ffns, rows, ids), lambda done: self.decoder.combine(
            done, *picks, handle
        )

    def start(
        self, ffns: "Ffns", x: Tensor, picks: tuple[Tensor, Tensor], layout: TokenLayout
    ) -> Callable[[], Tensor]:
        """Sends one micro-batch, and returns the call that gives its sums later.

        Both roles make the same calls in the same order. Between them an attention rank works on
        the next micro-batch, and an FFN rank on the one that has arrived.
        """
        group, stage = self._group, layout.stage
        if layout.capacity is not None and (group.has_windows or not group.device.is_gpu):
            return self._post(ffns, x, picks, layout.capacity, stage)
        # This exchange holds both roles until it is over, so what has arrived is computed first.
        stage.compute_arrivals()
        compute, combine = self.send(ffns, x, picks, layout.capacity, lambda: None)
        computed = stage.later(compute)
        return lambda: combine(computed())

    def _post(
        self, ffns: "Ffns", x: Tensor, picks: tuple[Tensor, Tensor], capacity: int, stage: Stage
    ) -> Callable[[], Tensor]:
        rows, ids, handle, receive = self.decoder.send(
            x, *picks, use_fp8=self._use_fp8, capacity=capacity, by_expert=False
        )

        def compute() -> Tensor:
            stage.settle(self)
            receive()
            return self._run(ffns, rows, ids)

        computed = stage.later(compute)

        def finish() -> Tensor:
            sums, hook = self.decoder.ep_engine.low_latency_combine(computed(), *picks, handle)
            assert hook
            if ffns.count and self._group.has_windows:
                stage.unsettled[self] = hook  # an FFN rank gets no rows back, and need not wait
            else:
                hook()
            return sums

        return finish
