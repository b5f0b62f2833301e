"""One rank's side of load balancing: its tables, choice of replicas, counts and moves."""

import time
from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.deep_ep.mailbox import Mailboxes
from fastdeploy_rocm.model_executor import ops

from .mover import Transfer, bytes_of, new_buffers
from .orders import ExpertFacts, Move, Report, Start
from .placement import Array
from .planner import rebalance_experts
from .tables import RedundantExpertManger

# With up to this many picks for each expert, a layer's time is that of reading weights.
DECODE_PICKS_ON_CPU, DECODE_PICKS_ON_GPU = 8, 64


class RankExperts:
    def __init__(
        self, groups: Groups, layers: int, experts: int, expert_groups: int, start: Start | None
    ) -> None:
        # Under AFD the attention ranks choose and count, and the FFN ranks hold and move.
        self._group = group = groups.role
        self._world, self._holders, self._holds = (
            groups.world,
            groups.config.ep_size,
            groups.has_ffns,
        )
        host_of = groups.world.job.host_of
        self._hosts = len({host_of[rank] for rank in groups.ep.ranks[: self._holders]})
        self._groups, self._start, device = expert_groups, start, group.device
        self.redundant = groups.config.redundant_experts(experts)
        self.tables = RedundantExpertManger(experts, layers, self.redundant, self._holders, device)
        self._slots = self.tables.num_replicas // self._holders
        # Without redundant experts there is nothing to choose, and no counts are exchanged.
        choice = groups.config.eplb.replica_choice
        self.solves = choice == "solve" or (choice == "auto" and self.redundant > 0)
        self._slot_picks = device.zeros([layers, self.tables.num_replicas], np.int32)
        self._rows = [self._slot_picks[layer] for layer in range(layers)]
        self._mailboxes, self._to_all = (
            Mailboxes(group),
            device.zeros([group.world_size, 1], np.int64),
        )
        self._weights: dict[int, Sequence[Tensor]] = {}
        self._buffers: dict[object, list[Tensor]] = {}
        self._transfer: Transfer | None = None
        self._switched, self._pause = False, 0.0
        if start:
            self._place(start)

    def _misfit(self, fault: str) -> ValueError:
        return ValueError(
            f"eplb_load_file is not for this model: {fault}; remove it, or name another"
        )

    def _place(self, start: Start) -> None:
        tables, group, placement = self.tables, self._world, np.array(start.placement)
        if max(start.layers) >= tables.num_hidden_layers:
            raise self._misfit(f"it has a layer {max(start.layers)}")
        if start.load:
            if len(start.load[0]) != tables.num_expert:
                raise self._misfit(f"it has {len(start.load[0])} experts, not {tables.num_expert}")
            sizes = tables.num_replicas, self._groups, self._hosts, self._holders
            placement = group.gather_arrays(rebalance_experts(start.load, *sizes)[0])[0]
        for layer, row in zip(start.layers, placement, strict=True):
            tables.set_layer(layer, row)

    def held(self, layer: int) -> list[int]:
        """The experts in this rank's slots."""
        return (
            self.tables.placement[layer]
            .reshape(-1, self._slots)[self._group.rank % self._holders]
            .tolist()
        )

    def add_layer(self, layer: int, weights: Sequence[Tensor]) -> int:
        """Each of `weights` has a row for each slot. Returns the bytes of any new buffers."""
        self._weights[layer] = weights
        if self._form(layer) in self._buffers:
            return 0
        self._buffers[self._form(layer)] = new_buffers(weights)
        return bytes_of(weights)

    def moves(self, tensor: Tensor) -> bool:
        return any(tensor is each for weights in self._weights.values() for each in weights)

    def _form(self, layer: int) -> object:
        return tuple((tuple(each.shape), each.dtype) for each in self._weights[layer])

    def touch_buffers(self) -> None:
        """Spares the first move its page faults."""
        alone, whole = self._group.block(1), [(0, self._slots)]
        for layer in {self._form(layer): layer for layer in self._weights}.values():
            for held, buffer in zip(
                self._weights[layer], self._buffers[self._form(layer)], strict=True
            ):
                alone.send(held, whole)(buffer, whole)

    def finish_loading(self) -> ExpertFacts:
        """What has been counted until now was warm-up."""
        layers = sorted(self._weights)
        if not layers:
            raise ValueError("enable_eplb needs a model with an MoE layer")
        if self._start and sorted(self._start.layers) != layers:
            raise self._misfit("it has other MoE layers")
        self._layers, self._counted = layers, self._read_counters()
        placement, size = self.tables.placement[layers].tolist(), bytes_of(self._weights[layers[0]])
        size = int(self._world.gather_arrays(size).max())
        return ExpertFacts(
            self.tables.num_hidden_layers,
            layers,
            self.tables.num_expert,
            self._groups,
            self._hosts,
            placement,
            size // self._slots,
            self.solves,
        )

    def choose(self, layer: int, ids: Tensor, capacity: int | None) -> Tensor:
        """Experts to slots, int64 [T, K]. `capacity` is that of a low-latency step."""
        group, experts = self._group, self.tables.num_expert
        counts = ops.count_picks(ids, experts).view([1, experts])
        box = self._mailboxes.take([counts], 1)
        box.post_picks(counts, self._to_all, marks_are_rows=True)
        few = experts * (DECODE_PICKS_ON_GPU if group.device.is_gpu else DECODE_PICKS_ON_CPU)
        decode = capacity is not None and capacity * group.world_size * ids.shape[1] <= few
        _, slots, copies, _ = self.tables.get_ep_rank_to_expert_id_list_by_layer(layer)
        chosen = ops.choose_replicas(
            ids,
            box.receive()[0],
            slots,
            copies,
            group.rank,
            self._slots,
            decode,
            self._rows[layer],
            ranks=self._holders,
        )
        box.release()
        return chosen

    def obey(self, move: Move | None) -> None:
        """Before a step, on all ranks alike."""
        self._switched = False
        if move is None:
            return
        began, layer = time.perf_counter(), move.layer
        if self._transfer is None:
            tensors = self._weights[layer], self._buffers[self._form(layer)]
            old = self.tables.placement[layer].tolist() if self._holds else move.row
            self._transfer = Transfer(self._group, *tensors, old, move.row)
        self._transfer.begin(move.waves)
        if move.switch:
            self._transfer.switch()
            self.tables.set_layer(layer, move.row)
            self._transfer, self._switched = None, True
        else:
            self._transfer.poll()
        self._group.device.synchronize()
        self._pause += time.perf_counter() - began

    def _read_counters(self) -> Array:
        counters = (
            self._slot_picks if self.solves else self.tables.model_tokens_per_expert_stats_list
        )
        return ops.to_array(counters).view(np.uint32)

    def report(self) -> Report:
        """After a step."""
        picks, began = b"", time.perf_counter()
        state = self._transfer.poll() if self._transfer else None
        pause, self._pause = self._pause + (time.perf_counter() - began if state else 0), 0.0
        if self._world.rank == 0 or not self.solves:
            before, self._counted = self._counted, self._read_counters()
            picks = (self._counted - before)[self._layers].tobytes()
        return Report(picks, "switched" if self._switched else state, pause)
