"""Which format each of a model's matrices is held in."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.model_executor.ops.coding import BF16, DEPTH, INT4, INT8, Coding, Format

from .stored import Part

Role = Literal["projection", "ffn", "vocabulary"]


class Fp8Config(BaseModel):
    """Activations are never rounded to FP8, so their scheme only has to store no tensors."""

    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt]
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def leaves_out(self, name: str) -> bool:
        modules = [*(self.modules_to_not_convert or ()), *(self.ignored_layers or ())]
        return any(fnmatchcase(f".{name}.", f"*.{module}.*") for module in modules)

    def coding(self, parts: Sequence[Part]) -> Coding:
        width = self.weight_block_size[1]
        group, start = min(width & -width, 1 << 24), (parts[0].columns or range(1)).start
        if group % DEPTH or start % DEPTH or any(self.leaves_out(part.name) for part in parts):
            return BF16
        return Coding(Format.FP8, group, start % group)


class _Given(BaseModel):
    quantization_config: dict[str, Any] | None = None


class _Fp8Given(BaseModel):
    quantization_config: Fp8Config


@dataclass(frozen=True)
class Quantization:
    method: Literal["wint8", "wint4"] | None = None
    fp8: Fp8Config | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, method: Literal["wint8", "wint4"] | None) -> "Quantization":
        """From config.json alone. A checkpoint's own quantisation wins over `method`."""
        given = checkpoint.read("config.json", _Given).quantization_config
        if not given:
            return cls(method)
        # The second key is that of -Paddle checkpoints.
        own = given.get("quant_method") or given.get("quantization", "an unnamed method")
        if own != "fp8":
            raise ValueError(f"'{checkpoint.name}' is quantised with {own}, which is not supported")
        return cls(fp8=checkpoint.read("config.json", _Fp8Given).quantization_config)

    def __str__(self) -> str:
        return "fp8" if self.fp8 else self.method or "bf16"

    def coding(self, parts: Sequence[Part], role: Role) -> Coding:
        """For a packed weight that holds these parts, which have the same columns."""
        if self.fp8:
            return BF16 if role == "vocabulary" else self.fp8.coding(parts)
        # In 4 bits, attention would double the error for a tenth fewer bytes.
        if self.method == "wint4" and role != "projection":
            return INT4
        return INT8 if self.method else BF16
