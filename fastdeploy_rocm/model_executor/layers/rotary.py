"""The rotary embedding's frequencies."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class RopeConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(default=1, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveFloat = 8192.0

    @model_validator(mode="after")
    def _is_complete(self) -> "RopeConfig":
        for name in _REQUIRED[self.rope_type]:
            if name not in self.model_fields_set:
                raise ValueError(f"rope type '{self.rope_type}' needs {name}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self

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
        return np.pad(base, (0, (head_dim - rotated) // 2)).astype(np.float32)
