"""FastDeploy's classes for expert parallelism, over this project's DeepEP-style `Buffer`.

Shapes are those of `distributed.deep_ep.buffer`, which also checks them.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from paddle import Tensor

from fastdeploy_rocm.config import MoEPhase
from fastdeploy_rocm.distributed import deep_ep, groups

from . import moe
from .ep_manager import DeepEPBufferManager as DeepEPBufferManager

Hook = Callable[[], None] | None


class DeepEPBuffer:
    """Sizes a `Buffer` for a role, and makes and frees it."""

    def __init__(
        self,
        group: Any,
        hidden_size: int,
        num_experts: int,
        ep_size: int,
        num_max_dispatch_tokens_per_rank: int,
        splitwise_role: str,
        moe_phase: MoEPhase,
        use_internode_ll_two_stage: bool = False,
        top_k: int = 8,
    ) -> None:
        self.group, self.hidden_size, self.num_experts = group, hidden_size, num_experts
        self.ep_size, self.splitwise_role, self.moe_phase = ep_size, splitwise_role, moe_phase
        self.num_max_dispatch_tokens_per_rank = tokens = num_max_dispatch_tokens_per_rank
        self.use_internode_ll_two_stage, self.top_k = use_internode_ll_two_stage, top_k
        self.deepep_buffer: deep_ep.Buffer | None = None

        kind, ranks = deep_ep.Buffer, 1 if group is None else group.world_size
        configs = kind.get_dispatch_config(ranks), kind.get_combine_config(ranks)
        nvl = [each.get_nvl_buffer_size_hint(2 * hidden_size, ranks) for each in configs]
        rdma = [each.get_rdma_buffer_size_hint(2 * hidden_size, ranks) for each in configs]
        if splitwise_role == "mixed" or moe_phase.phase == "decode":
            sizes = tokens, hidden_size, ep_size, num_experts
            if use_internode_ll_two_stage:
                rdma.append(kind.get_low_latency_rdma_size_hint_two_stage(*sizes, top_k))
                nvl.append(kind.get_low_latency_nvl_size_hint_two_stage(*sizes, top_k, False))
            else:
                rdma.append(kind.get_low_latency_rdma_size_hint(*sizes))
        self.num_nvl_bytes, self.num_rdma_bytes = max(nvl), max(rdma)

    def create_buffer(self) -> None:
        is_mixed, phase = self.splitwise_role == "mixed", self.moe_phase.phase
        slots, spare = divmod(self.num_experts, self.ep_size)
        if is_mixed or phase == "prefill":
            queue_pairs = max(24, slots)
        elif phase != "decode":
            raise ValueError(f"Unknown generation phase: {phase!r}")
        elif spare:
            raise ValueError(
                f"{self.num_experts} experts cannot be shared equally by {self.ep_size} ranks"
            )
        else:
            queue_pairs = self.ep_size // 8 if self.ep_size >= 16 else slots
        self.clear_buffer()
        self.deepep_buffer = deep_ep.Buffer(
            self.group,
            self.num_nvl_bytes,
            self.num_rdma_bytes,
            low_latency_mode=True,
            num_qps_per_rank=queue_pairs,
        )
        if is_mixed:
            self.deepep_buffer.set_num_sms(14)

    def clear_buffer(self) -> None:
        """All ranks call it together."""
        buffer, self.deepep_buffer = self.deepep_buffer, None
        # Paddle's own Buffer, and so whatever stands in for it, has no such method.
        if destroy := getattr(buffer, "destroy", None):
            destroy()

    def get_buffer(self) -> "deep_ep.Buffer | None":
        return self.deepep_buffer

    def clean_low_latency_buffer(self) -> None:
        if self.deepep_buffer is None:
            return
        sizes = self.num_max_dispatch_tokens_per_rank, self.hidden_size, self.num_experts
        if self.use_internode_ll_two_stage:
            self.deepep_buffer.clean_low_latency_two_stage_buffer(
                *sizes, self.top_k, self.ep_size, True
            )
        else:
            self.deepep_buffer.clean_low_latency_buffer(*sizes)

    def barrier_all(self) -> None:
        if self.deepep_buffer is not None:
            self.deepep_buffer.barrier_all()


class DeepEPEngine:
    """Owns a buffer. Its low-latency calls only send, and return the hook that receives."""

    def __init__(
        self,
        num_max_dispatch_tokens_per_rank: int,
        hidden_size: int,
        num_experts: int,
        ep_size: int,
        ep_rank: int,
        splitwise_role: str,
        moe_phase: MoEPhase,
        async_finish: bool = True,
        group: Any = None,
        use_internode_ll_two_stage: bool = False,
        top_k: int = 8,
    ) -> None:
        if group is None and ep_size > 1:
            group = groups.current().ep
            if group.world_size != ep_size:
                raise ValueError(
                    f"ep_size is {ep_size}, but the EP group has {group.world_size} ranks"
                )
        self.group, self.ep_size, self.rank_id = group, ep_size, ep_rank
        self.num_max_dispatch_tokens_per_rank = tokens = num_max_dispatch_tokens_per_rank
        self.hidden_size, self.num_experts = hidden_size, num_experts
        self.num_local_experts = num_experts // ep_size
        self.async_finish, self.ep_config = async_finish, None
        role = splitwise_role, moe_phase, use_internode_ll_two_stage, top_k
        self.buffer = DeepEPBuffer(group, hidden_size, num_experts, ep_size, tokens, *role)
        self.buffer.create_buffer()
        DeepEPBufferManager.set_engine(self)

    @property
    def deepep_engine(self) -> "deep_ep.Buffer | None":
        return self.buffer.deepep_buffer

    def clear_deep_ep_buffer(self) -> None:
        self.buffer.clear_buffer()

    def create_deep_ep_buffer(self) -> None:
        self.buffer.create_buffer()

    def clean_low_latency_buffer(self) -> None:
        self.buffer.clean_low_latency_buffer()

    def barrier_all(self) -> None:
        self.buffer.barrier_all()

    def _sizes(self, capacity: int | None) -> tuple[int, int]:
        return capacity or self.num_max_dispatch_tokens_per_rank, self.num_experts

    def low_latency_dispatch(
        self,
        hidden_states: Tensor,
        topk_idx: Tensor,
        expertwise_scale: None,
        use_fp8: bool = False,
        quant_group_size: int = 128,
        use_ue8m0: bool = False,
        capacity: int | None = None,
        by_expert: bool = True,
    ) -> tuple[Any, Tensor, Any, Hook]:
        """`capacity`, the same on all ranks, replaces the most tokens of a rank for this call."""
        rows, counts, handle, _, hook = _buffer_of(self).low_latency_dispatch(
            hidden_states,
            topk_idx,
            expertwise_scale,
            *self._sizes(capacity),
            use_fp8=use_fp8,
            return_recv_hook=True,
            num_per_channel=quant_group_size,
            use_ue8m0=use_ue8m0,
            by_expert=by_expert,
        )
        return rows, counts, handle, hook

    def low_latency_dispatch_two_stage(
        self,
        hidden_states: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        expertwise_scale: None,
        use_fp8: bool = False,
        quant_group_size: int = 128,
        capacity: int | None = None,
        by_expert: bool = True,
    ) -> tuple[Any, Tensor, Any, Hook]:
        rows, counts, _, handle, _, hook = _buffer_of(self).low_latency_dispatch_two_stage(
            hidden_states,
            topk_idx,
            topk_weights,
            *self._sizes(capacity),
            use_fp8=use_fp8,
            return_recv_hook=True,
            num_per_channel=quant_group_size,
            by_expert=by_expert,
        )
        return rows, counts, handle, hook

    def low_latency_combine(
        self, hidden_states: Tensor, topk_idx: Tensor, topk_weights: Tensor, handle: Any
    ) -> tuple[Tensor, Hook]:
        combined, _, hook = _buffer_of(self).low_latency_combine(
            hidden_states, topk_idx, topk_weights, handle, return_recv_hook=True
        )
        return combined, hook

    def low_latency_combine_two_stage(
        self,
        hidden_states: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        dispatch_use_fp8: bool,
        quant_group_size: int,
        handle: Any,
    ) -> tuple[Tensor, Hook]:
        combined, _, hook = _buffer_of(self).low_latency_combine_two_stage(
            hidden_states, topk_idx, topk_weights, handle, return_recv_hook=True
        )
        return combined, hook


def _buffer_of(engine: DeepEPEngine) -> "deep_ep.Buffer":
    if engine.deepep_engine is None:
        raise RuntimeError("DeepEP buffer not initialized: call create_deep_ep_buffer()")
    return engine.deepep_engine


class EPRunner:
    def __init__(
        self,
        top_k: int,
        hidden_size: int,
        num_experts: int,
        splitwise_role: str,
        moe_phase: MoEPhase,
        num_max_dispatch_tokens_per_rank: int = 1,
        ep_size: int = 1,
        ep_rank: int = 0,
        redundant_experts_num: int = 0,
        ep_group: Any = None,
        use_internode_ll_two_stage: bool = False,
    ) -> None:
        self.top_k, self.num_experts = top_k, num_experts
        self.redundant_experts_num = redundant_experts_num
        self.use_internode_ll_two_stage = use_internode_ll_two_stage
        self.ep_engine = DeepEPEngine(
            num_max_dispatch_tokens_per_rank=num_max_dispatch_tokens_per_rank,
            hidden_size=hidden_size,
            num_experts=num_experts + redundant_experts_num,
            ep_size=ep_size,
            ep_rank=ep_rank,
            splitwise_role=splitwise_role,
            moe_phase=moe_phase,
            group=ep_group,
            use_internode_ll_two_stage=use_internode_ll_two_stage,
            top_k=top_k,
        )

    def moe_select(
        self, layer: Any, gate_out: Tensor, live: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """(topk_idx, topk_weights), as `moe.select_experts` gives them."""
        return moe.select_experts(layer, gate_out, self.top_k, live)

    def clean_low_latency_buffer(self) -> None:
        self.ep_engine.clean_low_latency_buffer()

    def clear_deep_ep_buffer(self) -> None:
        self.ep_engine.clear_deep_ep_buffer()

    def create_deep_ep_buffer(self) -> None:
        self.ep_engine.create_deep_ep_buffer()


class EPPrefillRunner(EPRunner):
    """The normal exchange, for any number of tokens."""

    allocate_on_comm_stream: ClassVar[bool] = False

    def __init__(
        self,
        top_k: int,
        hidden_size: int,
        num_experts: int,
        splitwise_role: str,
        num_max_dispatch_tokens_per_rank: int,
        ep_size: int = 1,
        ep_rank: int = 0,
        redundant_experts_num: int = 0,
        moe_phase: MoEPhase | None = None,
        ep_group: Any = None,
        use_internode_ll_two_stage: bool = False,
    ) -> None:
        model = top_k, hidden_size, num_experts, splitwise_role, moe_phase or MoEPhase("prefill")
        ranks = ep_size, ep_rank, redundant_experts_num, ep_group, use_internode_ll_two_stage
        super().__init__(*model, num_max_dispatch_tokens_per_rank, *ranks)

    @staticmethod
    def set_allocate_on_comm_stream(allocate_on_comm_stream: bool = False) -> None:
        EPPrefillRunner.allocate_on_comm_stream = allocate_on_comm_stream

    def _streams(self, event: object) -> dict[str, Any]:
        return {
            "previous_event": event,
            "async_finish": self.ep_engine.async_finish,
            "allocate_on_comm_stream": self.allocate_on_comm_stream,
        }

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        expert_alignment: int = 1,
        x_scale_tensor: Tensor | None = None,
        previous_event: object = None,
    ) -> Any:
        """The results of `Buffer.dispatch`."""
        buffer, slots = _buffer_of(self.ep_engine), self.num_experts + self.redundant_experts_num
        per_rank, per_host, per_expert, in_rank, event = buffer.get_dispatch_layout(
            topk_idx, slots, **self._streams(previous_event)
        )
        return buffer.dispatch(
            x=x if x_scale_tensor is None else (x, x_scale_tensor),
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_host,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=topk_idx,
            topk_weights=topk_weights,
            expert_alignment=expert_alignment,
            config=self.ep_engine.ep_config,
            **self._streams(event),
        )

    def combine(
        self,
        tmp_ffn_out: Tensor,
        handle: Any,
        recv_topk_weights: Tensor | None,
        event: object = None,
    ) -> tuple[Tensor, Any]:
        """`tmp_ffn_out` has an unweighted row for each pick: the token's own rank weights them."""
        combined, _, event = _buffer_of(self.ep_engine).combine(
            x=tmp_ffn_out,
            handle=handle,
            topk_weights=recv_topk_weights,
            config=self.ep_engine.ep_config,
            per_pick=True,
            **self._streams(event),
        )
        return combined, event


class EPDecoderRunner(EPRunner):
    """The low-latency exchange. Each call takes a callable to run while its rows travel."""

    def __init__(
        self,
        top_k: int,
        hidden_size: int,
        num_experts: int,
        splitwise_role: str,
        num_max_dispatch_tokens_per_rank: int,
        ep_size: int = 1,
        ep_rank: int = 0,
        redundant_experts_num: int = 0,
        ep_group: Any = None,
        moe_phase: MoEPhase | None = None,
        use_internode_ll_two_stage: bool = False,
    ) -> None:
        model = top_k, hidden_size, num_experts, splitwise_role, moe_phase or MoEPhase("decode")
        ranks = ep_size, ep_rank, redundant_experts_num, ep_group, use_internode_ll_two_stage
        super().__init__(*model, num_max_dispatch_tokens_per_rank, *ranks)

    def send(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        expertwise_scale: None = None,
        use_fp8: bool = False,
        quant_group_size: int = 128,
        **options: Any,
    ) -> tuple[Any, Tensor, Any, Any]:
        """The first half of `dispatch`: its results, and then the hook that fills them."""
        engine, form = self.ep_engine, (expertwise_scale, use_fp8, quant_group_size)
        return (
            engine.low_latency_dispatch_two_stage(x, topk_idx, topk_weights, *form, **options)
            if self.use_internode_ll_two_stage
            else engine.low_latency_dispatch(x, topk_idx, *form, **options)
        )

    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        *form: Any,
        meanwhile: Hook = None,
        **options: Any,
    ) -> tuple[Any, Tensor, Any]:
        """(recv_x, recv_count, handle). The other arguments are those of `send`."""
        rows, counts, handle, hook = self.send(x, topk_idx, topk_weights, *form, **options)
        _run(meanwhile, hook)
        return rows, counts, handle

    def combine(
        self,
        ffn_out: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        quant_group_size: int = 128,
        meanwhile: Hook = None,
    ) -> Tensor:
        """The rows of the dispatch's layout, and this rank's own picks -> [T, H], weighted."""
        engine, picks = self.ep_engine, (ffn_out, topk_idx, topk_weights)
        combined, hook = (
            engine.low_latency_combine_two_stage(*picks, False, quant_group_size, handle)
            if self.use_internode_ll_two_stage
            else engine.low_latency_combine(*picks, handle)
        )
        _run(meanwhile, hook)
        return combined


def _run(*calls: Hook) -> None:
    for call in filter(None, calls):
        call()
