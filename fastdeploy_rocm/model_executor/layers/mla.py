"""Multi-head latent attention, always in its absorbed form: no head's key or value is ever made."""

from typing import Annotated

import numpy as np
from paddle import Tensor, nn
from pydantic import Field

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part, StoredPart
from fastdeploy_rocm.parallel_config import share

from .batch import Batch, Outputs
from .config import Count, DecoderConfig, Size
from .linear import Linear, fp32_weight
from .norm import AddRMSNorm

# DeepSeek's code and transformers both give the two inner norms this, whatever rms_norm_eps is.
EPSILON = 1e-6

Columns = Annotated[int, Field(ge=8, le=512, multiple_of=8)]


class LatentConfig(DecoderConfig):
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Columns = 512
    qk_nope_head_dim: Columns = 128
    qk_rope_head_dim: int = Field(default=64, ge=8, le=64, multiple_of=8)
    v_head_dim: Count = 128
    rope_interleave: bool = True

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def head_size(self) -> int:
        """Of the part that turns."""
        return self.qk_rope_head_dim

    @property
    def softmax_scale(self) -> float:
        size = self.qk_nope_head_dim + self.qk_rope_head_dim
        return float(size**-0.5 * self.rope_parameters.softmax_factor)


class Absorbed(nn.Layer):
    """kv_b_proj for some heads: `keys` takes queries to the latent, and `values` takes it back."""

    def __init__(self, plan: LoadPlan, name: str, config: LatentConfig, heads: range) -> None:
        super().__init__()
        latent, plain = config.kv_lora_rank, config.qk_nope_head_dim
        size = plain + config.v_head_dim
        self.whole_size = config.num_attention_heads * size * latent
        self.keys = ops.PackedWeight(latent, plain, len(heads), plan.device)
        self.values = ops.PackedWeight(config.v_head_dim, latent, len(heads), plan.device)

        def load(stored: list[StoredPart]) -> None:
            for head in range(len(heads)):
                rows = stored[0].read(head * size, (head + 1) * size)
                self.keys.write(ops.bf16_tensor(rows[:plain].T), matrix=head)
                self.values.write(ops.bf16_tensor(rows[plain:]), matrix=head)

        whole = Part(f"{name}.weight", (config.num_attention_heads * size, latent))
        plan.expect(
            [whole.with_rows(range(heads.start * size, heads.stop * size))],
            load,
            self.keys,
            self.values,
        )


class LatentAttention(nn.Layer):
    """Holds this rank's heads. Every rank computes and caches the whole latent."""

    def __init__(self, plan: LoadPlan, name: str, config: LatentConfig) -> None:
        super().__init__()
        tp, hidden, bias = plan.groups.tp, config.hidden_size, config.attention_bias
        all_heads = config.num_attention_heads
        latent = config.kv_lora_rank
        rank = config.q_lora_rank
        plain, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        heads = share(all_heads, tp.rank, tp.world_size)
        self.heads, self.sizes, self.device = len(heads), (latent, rope), plan.device
        self.scale = config.softmax_scale
        turned = config.rope_parameters.column_order(rope, config.rope_interleave)

        def weight(part: str, rows: int, columns: int) -> Part:
            return Part(f"{name}.{part}.weight", (rows, columns))

        self.q_a_proj = None
        if rank:
            self.q_a_proj = Linear(plan, [weight("q_a_proj", rank, hidden)], bias)
            self.q_a_layernorm = AddRMSNorm(plan, f"{name}.q_a_layernorm", rank, EPSILON, 1)
        query = weight("q_b_proj" if rank else "q_proj", all_heads * (plain + rope), rank or hidden)
        rows = np.add.outer(np.array(heads) * (plain + rope), np.r_[:plain, plain + turned])
        self.q_proj = Linear(plan, [query.with_rows(rows.ravel().tolist())])

        compress = weight("kv_a_proj_with_mqa", latent + rope, hidden)
        compress = compress.with_rows(np.r_[:latent, latent + turned].tolist())
        self.kv_a_proj = Linear(plan, [compress], bias)
        self.kv_a_norm = fp32_weight(plan, [Part(f"{name}.kv_a_layernorm.weight", (latent,))])
        self.kv_b_proj = Absorbed(plan, f"{name}.kv_b_proj", config, heads)
        output = weight("o_proj", hidden, all_heads * value)
        output = output.with_columns(range(heads.start * value, heads.stop * value))
        self.o_proj = Linear(plan, [output], bias)
        plan.ignore(f"{name}.rotary_emb.inv_freq")

    def new_cache(self, slots: int) -> Tensor:
        return ops.new_latent_cache(slots, *self.sizes, self.device)

    def forward(
        self, x: Tensor, batch: Batch, rotary: Tensor, cache: Tensor, outputs: Outputs | None
    ) -> Tensor:
        """As `Attention.forward`."""
        compressed = self.kv_a_proj(x, fp32_out=True)
        if self.q_a_proj is not None:
            x = self.q_a_layernorm(self.q_a_proj(x, fp32_out=True), None).bf16
        q, norm = self.q_proj(x, fp32_out=True), (self.kv_a_norm, EPSILON)
        plain, turned = ops.latent_cache(
            q, compressed, *norm, rotary, batch.slots, cache, self.heads
        )
        queries = batch.queries
        if outputs is not None:
            plain, turned = (ops.take_rows(part, outputs.rows) for part in (plain, turned))
            queries = outputs.queries
        absorbed = ops.head_linear(plain, self.kv_b_proj.keys)
        layout = queries.positions, queries.starts, batch.table_starts, batch.block_ids
        latents = ops.latent_attention(
            absorbed, turned, cache, *layout, batch.block_size, self.scale
        )
        return self.o_proj(ops.head_linear(latents, self.kv_b_proj.values, joined=True))
