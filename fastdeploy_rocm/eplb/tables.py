"""The placement as tensors that ops read, under FastDeploy's names. "ep_rank" means a slot."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops

from .placement import Array, as_placement, initial_placement, invert_placement


class RedundantExpertManger:
    """Four int32 tables, which change only in place, so that graphs stay valid. Moves no weights.

    They cover dense layers too. `placement` is the host's copy of slot -> expert, for reading.
    """

    def __init__(
        self,
        n_routed_experts: int | Sequence[int],
        num_hidden_layers: int,
        redundant_experts_num: int,
        ep_size: int,
        device: ops.Device | None = None,
    ) -> None:
        layers, experts = num_hidden_layers, int(np.ravel(n_routed_experts)[0])
        if layers < 1:
            raise ValueError(f"num_hidden_layers must be at least 1; got {layers}")
        self.num_expert, self.num_hidden_layers, self.ep_size = experts, layers, ep_size
        self.redundant_experts_num = redundant_experts_num
        self.num_replicas = slots = experts + redundant_experts_num
        self.placement = initial_placement(layers, experts, slots, ep_size)
        self._width = redundant_experts_num + 1

        device = device or ops.current_device()
        shapes = [slots], [experts, self._width], [experts], [experts]
        tables = [device.zeros([layers, *shape], np.int32) for shape in shapes]
        self.model_ep_rank_to_expert_id_list = tables[0]
        self.model_expert_id_to_ep_rank_array = tables[1]
        self.model_expert_in_rank_num_list = tables[2]
        self.model_tokens_per_expert_stats_list = tables[3]
        self._views = [tuple(table[layer] for table in tables) for layer in range(layers)]
        self._install(0, self.placement, *invert_placement(self.placement, experts, self._width))
        self._set_counters(1)

    def get_ep_rank_to_expert_id_list_by_layer(self, layer_id: int) -> tuple[Tensor, ...]:
        """Views of slot -> expert [P], expert -> slots [E, R + 1], copies [E] and picks [E]."""
        return self._views[self._checked(layer_id)]

    get_ep_rank_to_expert_id_list = get_ep_rank_to_expert_id_list_by_layer

    def get_expert_tokens_stats(
        self, verbose: bool = False, clear_stat: bool = False
    ) -> tuple[Array, Array | None, Array | None, Array | None]:
        """Copies of the picks and, if verbose, of expert -> slots, slot -> expert and copies."""
        picks = ops.to_array(self.model_tokens_per_expert_stats_list)
        if clear_stat:
            self._set_counters(0)
        if not verbose:
            return picks, None, None, None
        copies = ops.to_array(self.model_expert_in_rank_num_list)
        return picks, self.get_expert_id_to_ep_rank_array(), self.placement.copy(), copies

    def get_expert_id_to_ep_rank_array(self) -> Array:
        return ops.to_array(self.model_expert_id_to_ep_rank_array)

    def update_expert_rank_table(
        self,
        rank_expert_list: ArrayLike,
        logical_to_physical_map: ArrayLike,
        expert_count: ArrayLike,
        clear_stat: bool = True,
    ) -> None:
        """Installs the three results of `rebalance_experts`, or none if they disagree."""
        sizes = self.num_hidden_layers, self.num_expert, self.num_replicas
        table = as_placement(rank_expert_list, *sizes, "rank_expert_list")
        slots, copies = invert_placement(table, self.num_expert, self._width)
        if not np.array_equal(expert_count, copies):
            raise ValueError("expert_count does not agree with rank_expert_list")
        # An expert's slots may come in any order, which is kept.
        given, used = np.asarray(logical_to_physical_map), slots[..., : copies.max()]
        if given.ndim == 3:
            given = given[..., : used.shape[2]]
        if not (np.array_equal(given < 0, used < 0) and (np.sort(given) == np.sort(used)).all()):
            raise ValueError("logical_to_physical_map does not agree with rank_expert_list")
        used[:] = given
        self._install(0, table, slots, copies)
        if clear_stat:
            self._set_counters(0)

    def set_layer(self, layer: int, slot_to_expert: ArrayLike) -> None:
        """Installs one layer from its row [P], for the ops called afterwards. Keeps the picks."""
        sizes = 1, self.num_expert, self.num_replicas
        row = as_placement(np.asarray(slot_to_expert)[None], *sizes, "[slot_to_expert]")
        self._install(self._checked(layer), row, *invert_placement(row, sizes[1], self._width))

    def _checked(self, layer: int) -> int:
        if not 0 <= layer < self.num_hidden_layers:
            raise ValueError(f"layer must lie in 0 to {self.num_hidden_layers - 1}; got {layer}")
        return layer

    def _install(self, first: int, table: Array, slots: Array, copies: Array) -> None:
        self.placement[first : first + len(table)] = table
        ops.upload(self.model_ep_rank_to_expert_id_list, table, first)
        ops.upload(self.model_expert_id_to_ep_rank_array, slots, first)
        ops.upload(self.model_expert_in_rank_num_list, copies, first)

    def _set_counters(self, value: int) -> None:
        picks = self.model_tokens_per_expert_stats_list
        ops.upload(picks, np.full(picks.shape, value, np.int32))
