"""The rotary embedding's frequencies."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class RopeConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveFloat = 8192.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _is_complete(self) -> "RopeConfig":
        for name in _REQUIRED[self.rope_type]:
            if name not in self.model_fields_set:
                raise ValueError(f"rope type '{self.rope_type}' needs {name}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        if self.rope_type == "yarn" and (self.beta_fast < self.beta_slow or self.rope_theta <= 1):
            raise ValueError(
                "yarn needs a beta_fast of at least beta_slow, and a rope_theta over 1"
            )
        return self

    def _magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, self.factor))

    @property
    def table_factor(self) -> float:
        """What the cosines and sines are multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1)

    @property
    def softmax_factor(self) -> float:
        """What latent attention multiplies its scores by, since most of its columns do not turn."""
        return 1.0 if self.rope_type == "default" else self._magnitude(self.mscale_all_dim) ** 2

    def _yarn_ramp(self, rotated: int) -> tuple[float, float]:
        """The pairs that turn beta_fast and beta_slow times within the original context."""
        turns = self.original_max_position_embeddings / (2 * math.pi)
        low, high = (
            rotated / 2 * math.log(turns / beta, self.rope_theta)
            for beta in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, rotated - 1)

    def rotated(self, head_dim: int) -> int:
        """The leading columns of a head that turn."""
        return int(head_dim * self.partial_rotary_factor)

    def column_order(self, head_dim: int, interleaved: bool = False) -> NDArray[np.int64]:
        """The kernel pairs a head's halves, so queries and keys are loaded in this order."""
        turning, still = np.split(np.arange(head_dim), [self.rotated(head_dim)])
        halves = turning.reshape(-1, 2).T if interleaved else turning.reshape(2, -1)
        return np.hstack([halves, still.reshape(2, len(still) // 2)]).ravel()

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """Radians per position, [head_dim / 2]."""
        rotated = self.rotated(head_dim)
        base = self.rope_theta ** -(np.arange(0, rotated, 2) / rotated)
        if self.rope_type == "linear":
            base = base / self.factor
        elif self.rope_type == "llama3":
            # Waves that turned often within the original context stay; rare ones are stretched.
            turns = base * self.original_max_position_embeddings / (2 * np.pi)
            limits = self.low_freq_factor, self.high_freq_factor
            base = base * np.interp(turns, limits, (1 / self.factor, 1))
        elif self.rope_type == "yarn":
            low, high = self._yarn_ramp(rotated)
            stretched = np.clip((np.arange(len(base)) - low) / (high - low or 0.001), 0, 1)
            base = base * (1 - stretched + stretched / self.factor)
        return np.pad(base, (0, (head_dim - rotated) // 2)).astype(np.float32)
