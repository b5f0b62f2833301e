"""The parts of DeepEP's interface that tune its kernels and order its streams."""

from dataclasses import dataclass

from fastdeploy_rocm.model_executor.ops.exchange import FLAG_BYTES


@dataclass(frozen=True)
class Config:
    """The normal calls size their tensors to the tokens, and keep no memory between calls."""

    num_sms: int = 20

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 2 * FLAG_BYTES * num_ranks

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


class EventOverlap:
    """Every call is queued on the current stream, so later ops have nothing to wait for."""

    def current_stream_wait(self) -> None:
        pass

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        pass
