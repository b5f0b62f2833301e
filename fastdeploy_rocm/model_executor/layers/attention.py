"""Grouped-query attention over the paged cache."""

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part
from fastdeploy_rocm.parallel_config import share

from .batch import Batch, Outputs
from .config import DecoderConfig
from .linear import Linear, fp32_weight


class Attention(nn.Layer):
    """Holds this rank's heads. Where ranks outnumber KV heads, several hold the same one."""

    def __init__(
        self,
        plan: LoadPlan,
        name: str,
        config: DecoderConfig,
        scale: float | None = None,
        output_bias: bool = True,
        qk_norm: bool = False,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        tp, hidden, size = plan.groups.tp, config.hidden_size, config.head_size
        all_heads, all_kv_heads = config.num_attention_heads, config.kv_heads
        heads, sharing = share(all_heads, tp.rank, tp.world_size), all_heads // all_kv_heads
        kv_heads = range(heads[0] // sharing, heads[-1] // sharing + 1)
        self.heads, self.kv_heads = len(heads), len(kv_heads)
        self.head_dim, self.device = size, plan.device
        self.scale = size**-0.5 if scale is None else scale

        def rows(part: str, count: int, own: range, order: NDArray[np.int64]) -> Part:
            whole = Part(f"{name}.{part}_proj.weight", (count * size, hidden))
            return whole.with_rows(np.add.outer(np.array(own) * size, order).ravel().tolist())

        turned = config.rope_parameters.column_order(size, interleaved)
        qkv = [
            rows("q", all_heads, heads, turned),
            rows("k", all_kv_heads, kv_heads, turned),
            rows("v", all_kv_heads, kv_heads, np.arange(size)),
        ]
        self.qkv_proj = Linear(plan, qkv, config.attention_bias)
        norms = [Part(f"{name}.{part}_norm.weight", (size,), rows=turned.tolist()) for part in "qk"]
        self.norms = fp32_weight(plan, norms) if qk_norm else None
        self.epsilon = config.rms_norm_eps
        output = Part(f"{name}.o_proj.weight", (hidden, all_heads * size))
        output = output.with_columns(range(heads.start * size, heads.stop * size))
        self.o_proj = Linear(plan, [output], config.attention_bias and output_bias)
        plan.ignore(f"{name}.rotary_emb.inv_freq")  # some checkpoints store what the config implies

    def new_cache(self, slots: int) -> Tensor:
        return ops.new_kv_cache(slots, self.kv_heads, self.head_dim, self.device)

    def forward(
        self, x: Tensor, batch: Batch, rotary: Tensor, cache: Tensor, outputs: Outputs | None
    ) -> Tensor:
        """bf16 [T, H] -> this rank's term, for all rows or those of `outputs`. Caches all T."""
        qkv = self.qkv_proj(x, fp32_out=True)
        q = ops.rotary_cache(qkv, rotary, batch.slots, cache, self.heads, self.norms, self.epsilon)
        queries = batch.queries
        if outputs is not None:
            q, queries = ops.take_rows(q, outputs.rows), outputs.queries
        table = batch.table_starts, batch.block_ids, batch.block_size
        return self.o_proj(
            ops.paged_attention(q, cache, queries.positions, queries.starts, *table, self.scale)
        )
