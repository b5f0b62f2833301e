"""The pre-norm decoder that model families fill with their attention and FFN."""

import math
from collections.abc import Callable, Sequence

from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .attention import Attention
from .batch import Batch, Outputs
from .config import DecoderConfig
from .linear import Linear
from .norm import AddRMSNorm


class DecoderLayer(nn.Layer):
    def __init__(
        self, name: str, norm: Callable[[str], AddRMSNorm], attention: Attention, ffn: nn.Layer
    ) -> None:
        super().__init__()
        self.input_layernorm = norm(f"{name}.input_layernorm")
        self.self_attn = attention
        self.post_attention_layernorm = norm(f"{name}.post_attention_layernorm")
        self.mlp = ffn

    def forward(
        self,
        residual: Tensor,
        delta: Tensor | None,
        batch: Batch,
        rotary: Tensor,
        cache: Tensor,
        outputs: Outputs | None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the residual, and the FFN's output, which the next norm adds to it."""
        residual, x, _ = self.input_layernorm(residual, delta)
        attended = self.self_attn(x, batch, rotary, cache, outputs)
        if outputs is not None:
            residual = ops.take_rows(residual, outputs.rows)
        normed = self.post_attention_layernorm(residual, attended, self.mlp.needs_fp32_input)
        return normed.residual, self.mlp(normed)


class CausalLM(nn.Layer):
    """`blocks` gives the attention and the FFN of the layer with a given checkpoint name."""

    def __init__(
        self,
        plan: LoadPlan,
        config: DecoderConfig,
        blocks: Callable[[str], tuple[Attention, nn.Layer]],
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logits_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.config, self.embedding_scale, self.logits_scale = config, embedding_scale, logits_scale
        vocab, hidden = config.vocab_size, config.hidden_size

        def norm(name: str) -> AddRMSNorm:
            return AddRMSNorm(plan, name, hidden, config.rms_norm_eps, residual_scale)

        self.embed_tokens = Linear(plan, {"model.embed_tokens": vocab}, hidden)
        frequencies = config.rope_parameters.frequencies(config.head_size)
        self.frequencies = plan.device.fetch(ops.share_array(frequencies))
        names = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self.layers = nn.LayerList([DecoderLayer(name, norm, *blocks(name)) for name in names])
        self.norm = norm("model.norm")
        if config.tie_word_embeddings:
            plan.allow_copy("lm_head.weight", of="model.embed_tokens.weight")
            self.lm_head = self.embed_tokens
        else:
            self.lm_head = Linear(plan, {"lm_head": vocab}, hidden)

    def new_caches(self, slots: int) -> list[Tensor]:
        return [layer.self_attn.new_cache(slots) for layer in self.layers]

    def cache_bytes_per_token(self) -> int:
        slots = 256  # a whole number of the groups that the layout stores
        return sum(2 * math.prod(cache.shape) for cache in self.new_caches(slots)) // slots

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """The final hidden states of the batch's outputs, bf16 [outputs, H]."""
        residual = ops.embedding(batch.token_ids, self.embed_tokens.weight, self.embedding_scale)
        rotary = ops.rotary_table(batch.queries.positions, self.frequencies)
        delta = None
        for layer, cache in zip(self.layers, caches, strict=True):
            # Of the other tokens, later steps need only the last layer's keys and values.
            outputs = batch.outputs if cache is caches[-1] else None
            residual, delta = layer(residual, delta, batch, rotary, cache, outputs)
        return self.norm(residual, delta).bf16

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """bf16 [rows, H] -> fp32 [rows, vocabulary]."""
        return self.lm_head(hidden, self.logits_scale, fp32_out=True)
