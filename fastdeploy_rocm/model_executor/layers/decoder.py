"""The pre-norm decoder that model families fill with their attention and FFN."""

import math
from collections.abc import Callable, Sequence

from paddle import Tensor, nn

from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan

from .attention import Attention
from .batch import Batch
from .config import DecoderConfig
from .mla import LatentAttention
from .norm import AddRMSNorm
from .vocabulary import Vocabulary

AnyAttention = Attention | LatentAttention
type Delta = Tensor | Callable[[], Tensor] | None
"""An FFN's output, or the call that fetches it from other ranks."""


def resolved(delta: Delta) -> Tensor | None:
    return delta() if callable(delta) else delta


class DecoderLayer(nn.Layer):
    def __init__(
        self, name: str, norm: Callable[[str], AddRMSNorm], attention: AnyAttention, ffn: nn.Layer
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
        layout: TokenLayout,
        rotary: Tensor,
        cache: Tensor,
        is_last: bool,
    ) -> tuple[Tensor, Delta]:
        """Returns the residual, and the FFN's output, which the next norm adds to it."""
        # Of the other tokens, later steps need only the last layer's keys and values.
        outputs, kept = (batch.outputs, layout.of_outputs) if is_last else (None, layout)
        residual, x, _ = self.input_layernorm(residual, delta)
        attended = self.self_attn(layout.gather(x, layout.tp), batch, rotary, cache, outputs)
        if outputs is not None:
            residual = kept.take(ops.take_rows(layout.gather(residual, layout.tp), outputs.rows))
        attended = kept.reduce(attended, layout.tp)
        normed = self.post_attention_layernorm(residual, attended, self.mlp.needs_fp32_input)
        return normed.residual, self.mlp(normed, kept)


class CausalLM(nn.Layer):
    """`blocks` gives the attention and the FFN of the layer with an index and a checkpoint name."""

    def __init__(
        self,
        plan: LoadPlan,
        config: DecoderConfig,
        blocks: Callable[[int, str], tuple[AnyAttention, nn.Layer]],
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logits_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.config, self.embedding_scale, self.logits_scale = config, embedding_scale, logits_scale
        vocab, hidden = config.vocab_size, config.hidden_size

        def norm(name: str) -> AddRMSNorm:
            return AddRMSNorm(plan, name, hidden, config.rms_norm_eps, residual_scale)

        self.embed_tokens = Vocabulary(plan, "model.embed_tokens", vocab, hidden)
        frequencies = config.rope_parameters.frequencies(config.head_size)
        self.frequencies = plan.device.fetch(ops.share_array(frequencies))
        self.rotary_scale = config.rope_parameters.table_factor
        names = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self.layers = nn.LayerList(
            [DecoderLayer(name, norm, *blocks(index, name)) for index, name in enumerate(names)]
        )
        self.norm = norm("model.norm")
        if config.tie_word_embeddings:
            plan.allow_copy("lm_head.weight", of="model.embed_tokens.weight")
            self.lm_head = self.embed_tokens
        else:
            self.lm_head = Vocabulary(plan, "lm_head", vocab, hidden)

    def new_caches(self, slots: int) -> list[Tensor]:
        return [layer.self_attn.new_cache(slots) for layer in self.layers]

    def cache_bytes_per_token(self) -> int:
        slots = 256  # a whole number of the groups that the layout stores
        return sum(2 * math.prod(cache.shape) for cache in self.new_caches(slots)) // slots

    def forward(
        self, stages: Sequence[tuple[Batch, TokenLayout]], caches: Sequence[Tensor]
    ) -> list[Tensor]:
        """For each micro-batch, the final hidden states of its outputs, bf16 [outputs, H].

        A layer takes them in turn, so under AFD one is with the FFN ranks while the next attends.
        """
        states: list[tuple[Tensor, Delta]] = [
            (self.embed_tokens.embed(batch.token_ids, layout, self.embedding_scale), None)
            for batch, layout in stages
        ]
        rotaries = [
            ops.rotary_table(batch.queries.positions, self.frequencies, self.rotary_scale)
            for batch, _ in stages
        ]
        for layer, cache in zip(self.layers, caches, strict=True):
            for index, (stage, rotary) in enumerate(zip(stages, rotaries, strict=True)):
                residual, delta = states[index]
                states[index] = layer(
                    residual, resolved(delta), *stage, rotary, cache, cache is caches[-1]
                )
        return [
            layout.of_outputs.gather(self.norm(residual, resolved(delta)).bf16, layout.tp)
            for (residual, delta), (_, layout) in zip(states, stages, strict=True)
        ]

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """bf16 [rows, H] -> fp32 [rows, vocabulary]."""
        return self.lm_head.logits(hidden, self.logits_scale)

    def serve_logits(self) -> None:
        """Every rank ends a step with this, since others may need its part of the head."""
        self.lm_head.serve(self.logits_scale)
