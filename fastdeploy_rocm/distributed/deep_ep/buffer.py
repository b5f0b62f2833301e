"""DeepEP's `Buffer`, with Paddle's order of arguments.

T counts a rank's tokens, H is the hidden size and K a token's picks. N ranks hold L of the
`num_experts` slots each, and M is the most tokens that a rank sends in a low-latency call.
`topk_idx` is int64 [T, K], where -1 is no expert, and `topk_weights` is fp32 [T, K]. Every rank
must make the same calls in the same order, also with no tokens.
"""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_rocm.distributed.group import Group
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.fp8 import GROUP

from . import exact
from .checks import planes_of, require_picks, require_tensor, slots_per_rank
from .config import Config, EventOverlap
from .exact import Planes, Route, on_device
from .low_latency import Delivery, Hook, LowLatency
from .mailbox import plane_offsets

type Rows = Tensor | tuple[Tensor, Tensor]
"""bf16 values, or e4m3 values and their scales."""

DONE = EventOverlap()


def _rows_of(planes: Planes) -> Rows:
    return planes[0] if len(planes) == 1 else (planes[0], planes[1])


def _hook_or_run(hook: Hook, return_recv_hook: bool) -> Hook | None:
    if not return_recv_hook:
        hook()
        return None
    waiting = [hook]
    return lambda: waiting.pop()() if waiting else None


class Buffer:
    """The sizes and `num_qps_per_rank` are not needed: memory is taken as the calls require."""

    num_sms = Config.num_sms

    def __init__(
        self,
        group: Group | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 12,
    ) -> None:
        if not isinstance(group, Group | None):
            raise ValueError("group must be one from fastdeploy_rocm.distributed.init(), or None")
        self.group = group = group or Group.alone()
        self.rank, self.group_size = group.rank, group.world_size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self._low_latency = LowLatency(group)

    @classmethod
    def set_num_sms(cls, new_num_sms: int) -> None:
        """Only recorded: a kernel's grid follows its rows."""
        cls.num_sms = new_num_sms

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_ranks: int,
        num_experts: int,
        top_k: int = 8,
    ) -> int:
        """The bytes of a rank's windows for one dispatch and one combine at a time."""
        tokens = num_max_dispatch_tokens_per_rank
        there = plane_offsets(num_ranks, tokens, [8 * top_k, 2 * hidden])[-1]
        return there + plane_offsets(num_ranks, tokens * top_k, [2 * hidden])[-1]

    get_low_latency_rdma_size_hint_two_stage = get_low_latency_rdma_size_hint

    @staticmethod
    def get_low_latency_nvl_size_hint_two_stage(
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_ranks: int,
        num_experts: int,
        top_k: int,
        use_fp8: bool,
    ) -> int:
        """The bytes of the window for the second stage."""
        rows = [hidden, 4 * -(-hidden // GROUP)] if use_fp8 else [2 * hidden]
        return plane_offsets(num_ranks, num_max_dispatch_tokens_per_rank, [8 * top_k, *rows])[-1]

    def clean_low_latency_buffer(self, *sizes: Any) -> None:
        """There is nothing to clean: the two modes share no memory."""

    clean_low_latency_two_stage_buffer = clean_low_latency_buffer

    def barrier_all(self) -> None:
        self.group.barrier()

    def destroy(self) -> None:
        """Frees the windows, on all ranks together. Graphs that used them must not run again."""
        self._low_latency.close()

    def _picks_on_host(self, topk_idx: Tensor, num_experts: int) -> exact.Array:
        require_picks(topk_idx, None, None)
        ids = ops.to_array(topk_idx)
        if ids.size and not -1 <= ids.min() <= ids.max() < num_experts:
            raise ValueError(f"topk_idx must lie between -1 and {num_experts - 1}")
        return ids

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: object = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Tokens for each rank, for each host (None on one), and for each slot, all int32; then
        bool [T, N] for whether a token goes to a rank."""
        group, slots = self.group, slots_per_rank(num_experts, self.group_size)
        ids = self._picks_on_host(topk_idx, num_experts)
        in_rank = exact.holders(ids, 0, slots, group.world_size)
        per_host = None
        if group.hosts > 1 and group.can_relay:
            in_host = exact.holders(ids, 0, num_experts // group.hosts, group.hosts)
            per_host = on_device(group, in_host.sum(0), np.int32)
        per_slot = np.bincount(ids[ids >= 0], minlength=num_experts)
        per_rank, per_expert = (on_device(group, n, np.int32) for n in (in_rank.sum(0), per_slot))
        return per_rank, per_host, per_expert, on_device(group, in_rank, np.bool_), DONE

    def dispatch(
        self,
        x: Rows,
        handle: Route | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: object = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Route | None, EventOverlap]:
        """Sends each token once to each rank that it picks, and to another host only once.

        It needs `topk_idx`, and of the layout `num_tokens_per_expert`.
        Returns the T' received tokens in the order of their ranks; their picks as local ids, with
        -1 and weight 0 for other ranks'; each local slot's picks, rounded up to `expert_alignment`;
        and the handle. With a handle, the same tokens' new rows are sent, and only they return.
        """
        group, planes = self.group, planes_of(x)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("with a handle, dispatch takes neither topk_idx nor topk_weights")
            require_tensor(planes[0], "x", planes[0].dtype, [len(handle.sent_ids), None])
            sent = handle.sent_ids, handle.sent_weights, handle.slots
            arrived, _ = exact.dispatch(group, planes, *sent, True)()
            return _rows_of(arrived), None, None, None, None, DONE
        if topk_idx is None or num_tokens_per_expert is None or expert_alignment < 1:
            raise ValueError("dispatch needs topk_idx, its layout and a positive expert_alignment")
        require_picks(topk_idx, topk_weights, planes[0].shape[0])
        num_experts = num_tokens_per_expert.shape[0]
        ids = self._picks_on_host(topk_idx, num_experts)
        slots = slots_per_rank(num_experts, group.world_size)
        weights = (
            np.ones(ids.shape, np.float32) if topk_weights is None else ops.to_array(topk_weights)
        )
        arrived, route = exact.dispatch(group, planes, ids, weights, slots, True)()
        counts = np.bincount(route.ids.ravel()[route.picks], minlength=slots)
        return (
            _rows_of(arrived),
            on_device(group, route.ids, np.int64),
            None if topk_weights is None else on_device(group, route.weights, np.float32),
            (counts + -counts % expert_alignment).tolist(),
            route,
            DONE,
        )

    def combine(
        self,
        x: Tensor,
        handle: Route,
        topk_weights: Tensor | None = None,
        config: Config | None = None,
        previous_event: object = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        per_pick: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """bf16 [T', H] -> [T, H], summed over ranks without weights; and the same for the weights.

        With `per_pick`, `x` has a row for each pick that was received: all [T' * K], or only this
        rank's, in that order. The token's rank weights them as dispatched and sums them in pick
        order, which gives the bits of one rank wherever the experts are.
        """
        group = self.group
        if not isinstance(handle, Route):
            raise ValueError("handle must come from dispatch")
        if per_pick:
            x = x.flatten(0, 1) if isinstance(x, Tensor) and x.ndim == 3 else x
            require_tensor(x, "x", paddle.bfloat16, [None, None])
            if x.shape[0] != len(handle.picks):
                require_tensor(x, "x with a row for each pick", x.dtype, [handle.ids.size, None])
                x = ops.take_rows(x, on_device(group, handle.picks, np.int32))
            sent_weights = on_device(group, handle.sent_weights, np.float32)
            combined = exact.combine_picks(handle, x)(sent_weights, None)
        else:
            require_tensor(x, "x", paddle.bfloat16, [len(handle.ids), None])
            combined = exact.combine_tokens(handle, x)
        if topk_weights is None:
            return combined, None, DONE
        require_tensor(topk_weights, "topk_weights", paddle.float32, list(handle.ids.shape))
        summed = exact.combine_weights(handle, ops.to_array(topk_weights))
        return combined, on_device(group, summed, np.float32), DONE

    def _low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        capacity: int,
        num_experts: int,
        fp8: tuple[int, bool, bool] | None,
        by_expert: bool,
        two_stage: bool,
    ) -> tuple[Rows, Tensor, Tensor | None, Delivery, Hook]:
        require_tensor(x, "x", paddle.bfloat16, [None, None])
        group, tokens, slots = self.group, x.shape[0], slots_per_rank(num_experts, self.group_size)
        require_picks(topk_idx, None, tokens)
        if not max(1, tokens) <= capacity:
            raise ValueError(
                f"{tokens} tokens exceed num_max_dispatch_tokens_per_rank of {capacity}"
            )
        if not group.device.is_gpu and by_expert:  # a GPU, and a graph, would have to wait for it
            ids = np.sort(self._picks_on_host(topk_idx, num_experts))
            if ((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)).any():
                raise ValueError("a token picks one expert twice")
        planes = ops.quantize_fp8(x, *fp8) if fp8 else (x,)
        sent = group.device.empty([tokens, group.hosts], paddle.bool) if two_stage else None
        delivery, hook = self._low_latency.dispatch(
            planes, topk_idx, capacity, slots, by_expert, sent
        )
        if delivery.counts is None:
            return _rows_of(delivery.planes), delivery.ids, sent, delivery, hook
        stacked = [
            each.view([slots, group.world_size * capacity, each.shape[1]])
            for each in delivery.planes
        ]
        return _rows_of(stacked), delivery.counts, sent, delivery, hook

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        expertwise_scale: None,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = GROUP,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        by_expert: bool = True,
    ) -> tuple[Rows, Tensor, Delivery, EventOverlap, Hook | None]:
        """bf16 [T, H] -> [L, N * M, H] with a row for each pick, and int32 [L] counts of them.

        Other rows are undefined, and the next call but one reuses the memory. Without `by_expert`
        a token is not copied for each of its picks: the results are [N * M, H] and its picks as
        local ids, int64 [N * M, K].
        """
        if expertwise_scale is not None:
            raise ValueError("expertwise_scale is not supported: scales are made for each token")
        fp8 = (num_per_channel, round_scale, use_ue8m0) if use_fp8 else None
        rows, counts, _, handle, hook = self._low_latency_dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, fp8, by_expert, False
        )
        return rows, counts, handle, DONE, _hook_or_run(hook, return_recv_hook)

    def low_latency_dispatch_two_stage(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        use_fp8: bool = True,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        num_per_channel: int = GROUP,
        by_expert: bool = True,
    ) -> tuple[Rows, Tensor, Tensor, Delivery, EventOverlap, Hook | None]:
        """The same, but a token goes to each host once and fans out there. The third result is
        bool [T, hosts]: where it went. The weights stay here, where the sum is made."""
        fp8 = (num_per_channel, False, False) if use_fp8 else None
        rows, counts, sent, handle, hook = self._low_latency_dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, fp8, by_expert, True
        )
        return rows, counts, sent, handle, DONE, _hook_or_run(hook, return_recv_hook)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Delivery,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """bf16 [L, N * M, H], and this rank's own picks -> [T, H], summed in pick order.

        After a dispatch without `by_expert`, `x` is [N * M * K, H].
        """
        if not isinstance(handle, Delivery) or not handle.has_arrived:
            raise ValueError("handle must come from a low-latency dispatch whose hook has run")
        require_picks(topk_idx, topk_weights, handle.tokens, handle.ids.shape[1])
        tokens, top_k = handle.ids.shape
        shape = [tokens * top_k] if handle.counts is None else [len(handle.slots), tokens]
        if handle.counts is None and x.shape[:1] == [0]:  # from a rank whose slots nothing picks
            shape = [0]
        require_tensor(x, "x", paddle.bfloat16, [*shape, None])
        rows = x if x.ndim == 2 else x.flatten(0, 1)
        out = ops.new_rows(rows, handle.tokens) if out is None else out
        require_tensor(out, "out", paddle.bfloat16, [handle.tokens, rows.shape[1]])
        hook = self._low_latency.combine(handle, rows, topk_idx, topk_weights, out)
        return out, DONE, _hook_or_run(hook, return_recv_hook)

    def low_latency_combine_two_stage(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Delivery,
        dispatch_use_fp8: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        num_per_channel: int = GROUP,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """As `low_latency_combine`: a sum on the way would depend on where the experts are."""
        return self.low_latency_combine(
            x, topk_idx, topk_weights, handle, False, async_finish, return_recv_hook, out
        )
