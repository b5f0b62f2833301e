"""Grouped-query attention over the paged cache."""

from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .batch import Batch, Outputs
from .config import DecoderConfig
from .linear import Linear


class Attention(nn.Layer):
    def __init__(
        self, plan: LoadPlan, name: str, config: DecoderConfig, scale: float | None = None
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads = config.num_attention_heads, config.kv_heads
        self.head_dim, self.device = config.head_size, plan.device
        self.scale = self.head_dim**-0.5 if scale is None else scale
        hidden, bias = config.hidden_size, config.attention_bias
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        sizes = {f"{name}.{part}_proj": count * self.head_dim for part, count in heads.items()}
        self.qkv_proj = Linear(plan, sizes, hidden, bias)
        self.o_proj = Linear(plan, {f"{name}.o_proj": hidden}, self.heads * self.head_dim, bias)
        plan.ignore(f"{name}.rotary_emb.inv_freq")  # some checkpoints store what the config implies

    def new_cache(self, slots: int) -> Tensor:
        return ops.new_kv_cache(slots, self.kv_heads, self.head_dim, self.device)

    def forward(
        self, x: Tensor, batch: Batch, rotary: Tensor, cache: Tensor, outputs: Outputs | None
    ) -> Tensor:
        """bf16 [T, H] -> bf16 [T, H], or only the rows of `outputs`. Caches all T either way."""
        q = ops.rotary_cache(
            self.qkv_proj(x, fp32_out=True), rotary, batch.slots, cache, self.heads
        )
        queries = batch.queries
        if outputs is not None:
            q, queries = ops.take_rows(q, outputs.rows), outputs.queries
        table = batch.table_starts, batch.block_ids, batch.block_size
        return self.o_proj(
            ops.paged_attention(q, cache, queries.positions, queries.starts, *table, self.scale)
        )
