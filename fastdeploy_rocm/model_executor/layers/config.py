"""The part of config.json that all decoder families share."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, model_validator

from fastdeploy_rocm.parallel_config import ModelShape

from .rotary import RopeConfig

# Far above any model, and low enough that a damaged file is refused at once.
Count = Annotated[int, Field(ge=1, le=1 << 10)]
Size = Annotated[int, Field(ge=1, le=1 << 24)]


@dataclass(frozen=True)
class MoeSpec:
    """What a model's MoE layers have in common."""

    hidden: int
    experts: int
    top_k: int
    width: int
    # noaux_tc: sigmoid, with a bias. group_limited_greedy: softmax. greedy: a normalised softmax,
    # perhaps with a bias, to which the settings below do not apply.
    topk_method: str = "greedy"
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0
    renormalize: bool = True

    def __post_init__(self) -> None:
        if self.experts % self.n_group or self.topk_group > self.n_group:
            raise ValueError("n_group must divide the experts, and be at least topk_group")
        if self.top_k > self.experts // self.n_group * self.topk_group:
            raise ValueError("num_experts_per_tok exceeds the experts that a token can choose from")


class DecoderConfig(BaseModel):
    """Defaults are those of transformers. Keys that do not bear on inference are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)
    # Whether ids beyond the tokenizer's, which pad the vocabulary, get no probability.
    masks_spare_logits: ClassVar[bool] = False

    may_rotate_in_part: ClassVar[bool] = False
    rope_defaults: ClassVar[dict[str, float]] = {}

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: NonNegativeFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: RopeConfig
    num_max_dispatch_tokens_per_rank: int | None = Field(default=None, ge=1, le=4096)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        """How far back attention sees, if that is limited."""
        return None

    @property
    def moe(self) -> MoeSpec | None:
        return None

    @property
    def shape(self) -> ModelShape:
        moe, dense = self.moe, self.intermediate_size
        experts, width = (moe.experts, min(dense, moe.width)) if moe else (0, dense)
        return ModelShape(self.num_attention_heads, self.kv_heads, experts, width, self.vocab_size)

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Rope settings are found at the top level, in rope_scaling and in rope_parameters."""
        top = cls.rope_defaults | values
        rope = {key: top.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        for key in ("rope_parameters", "rope_scaling"):
            if not isinstance(values.get(key), dict | None):
                raise ValueError(f"{key} must be an object")
            nested = dict(values.get(key) or {})
            if "type" in nested:
                nested.setdefault("rope_type", nested["type"])
            rope |= nested
        given = {key: value for key, value in rope.items() if value is not None}
        return values | {"rope_parameters": given}

    @model_validator(mode="after")
    def _sizes_fit(self) -> "DecoderConfig":
        self.moe  # noqa: B018  (which checks itself)
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.window and self.window < self.max_position_embeddings:
            raise ValueError(
                f"a sliding_window of {self.window} is not supported, since it is shorter than "
                f"max_position_embeddings of {self.max_position_embeddings}"
            )
        if self.head_size not in range(2, 257, 2):
            raise ValueError(f"head_dim must be even and at most 256; got {self.head_size}")
        if self.rope_parameters.partial_rotary_factor != 1 and not self.may_rotate_in_part:
            raise ValueError("partial_rotary_factor must be 1 in this architecture")
        if self.rope_parameters.rotated(self.head_size) % 2:
            raise ValueError("partial_rotary_factor must leave an even number of columns to rotate")
        return self
