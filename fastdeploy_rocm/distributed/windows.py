"""Memory of each rank that the others on its host write into."""

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.model_executor.ops import peer_memory

from .group import Group


class Windows:
    """Made by all of a group together. If one of them cannot, all raise OSError."""

    def __init__(self, group: Group, size: int) -> None:
        self._group, device = group, group.device
        if len(set(group.gather_arrays(size))) > 1:
            raise ValueError(
                "the ranks differ in num_max_dispatch_tokens_per_rank, the hidden size or top-k"
            )
        self.mapped: dict[int, Tensor] = {}
        handle, fault = bytes(peer_memory.HANDLE_BYTES), None
        try:
            self.own, handle = peer_memory.share_memory(device, size)
        except OSError as error:
            fault = error
        handles = group.gather_arrays(np.frombuffer(handle, np.uint8))
        near = filter(group.is_near, range(group.world_size)) if handles.any(1).all() else ()
        try:
            for peer in near:
                if peer == group.rank:
                    self.mapped[peer] = self.own
                else:
                    theirs = handles[peer].tobytes()
                    self.mapped[peer] = peer_memory.open_memory(device, theirs, size)
        except OSError as error:
            fault = error
        if (failed := group.gather_arrays(fault is not None)).any():
            self.close()
            first = group.ranks[int(failed.argmax())]
            raise fault or OSError(f"rank {first} cannot share its memory")

    def close(self) -> None:
        """Also by all together, since peers must let go of memory before its owner does."""
        self._group.barrier()
        self.mapped.clear()
        self._group.barrier()
