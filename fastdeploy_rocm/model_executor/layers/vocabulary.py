"""The embedding and the head, whose rows a group of ranks shares out."""

import numpy as np
import paddle
from paddle import Tensor, nn

from fastdeploy_rocm.distributed.dp_utils import TokenLayout, all_gather_rows
from fastdeploy_rocm.distributed.group import spans_of
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part

from .linear import load_packed

_FINISHED = -1


class Vocabulary(nn.Layer):
    def __init__(self, plan: LoadPlan, name: str, vocab: int, hidden: int) -> None:
        super().__init__()
        self.group = group = plan.groups.logits
        self.vocab, self.whole_size, size = vocab, vocab * hidden, -(-vocab // group.world_size)
        self._own = range(vocab)[group.rank * size : (group.rank + 1) * size]
        parts = [Part(f"{name}.weight", (vocab, hidden)).with_rows(self._own)]
        coding = plan.coding(parts, "vocabulary")
        self.weight = ops.PackedWeight(size, hidden, 1, plan.device, coding)
        load_packed(plan, parts, self.weight.write, self.weight)
        self._mask: Tensor | None = None

    def mask_from(self, first_id: int) -> None:
        """Makes the logits of this id and all later ones -inf."""
        ids = self._own.start + np.arange(self.weight.n)
        mask = np.where(ids < first_id, 0, -np.inf).astype(np.float32)
        self._mask = self.group.device.fetch(ops.share_array(mask))

    def embed(self, token_ids: Tensor, layout: TokenLayout, scale: float) -> Tensor:
        """The replica's int32 ids -> fp32 rows for the tokens that this rank holds."""
        ids, first = layout.gather(layout.take(token_ids), self.group), self._own.start
        rows = ops.embedding(ids, self.weight, scale, first if self.group.world_size > 1 else -1)
        return layout.reduce(rows, self.group)

    def logits(self, hidden: Tensor, scale: float) -> Tensor:
        """bf16 [rows, H] -> fp32 [rows, vocabulary]. The group's others must be in `serve`."""
        if self.group.world_size == 1:
            return ops.linear(hidden, self.weight, self._mask, scale, True)
        return self._round(hidden, self.group.gather_arrays(hidden.shape[0]).tolist(), scale)

    def serve(self, scale: float) -> None:
        """Computes this rank's columns of the others' logits, until none of them wants more."""
        group = self.group
        while group.world_size > 1 and max(asked := group.gather_arrays(_FINISHED).tolist()) >= 0:
            self._round(group.device.empty([0, self.weight.k], paddle.bfloat16), asked, scale)

    def _round(self, hidden: Tensor, asked: list[int], scale: float) -> Tensor:
        group, counts = self.group, [max(0, count) for count in asked]
        rows = all_gather_rows(hidden, counts, group)
        columns = ops.linear(rows, self.weight, self._mask, scale, True)
        parts = group.swap(columns, spans_of(counts), [hidden.shape[0]] * group.world_size)
        return ops.join_columns(parts, group.world_size, self.vocab)
