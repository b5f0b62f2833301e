"""The formats of packed weights, as custom_ops/common/coding.h lays them out."""

from dataclasses import dataclass
from enum import IntEnum

DEPTH = 32
"""Groups and phases are multiples of this."""


class Format(IntEnum):
    BF16 = 0
    INT8 = 1
    INT4 = 2
    FP8 = 3
    COMPACT = 4  # bf16 of which the CPU reads 12 bits, and gets the same results


@dataclass(frozen=True)
class Coding:
    """Each output has a scale for every `group` inputs. The first group is `phase` inputs short."""

    format: Format = Format.BF16
    group: int = 0
    phase: int = 0

    @property
    def attribute(self) -> list[int]:
        return [int(self.format), self.group, self.phase]

    @property
    def is_bf16(self) -> bool:
        return self.format in (Format.BF16, Format.COMPACT)

    @property
    def bytes_per_weight(self) -> float:
        """With its share of a scale. Limits count a compact weight as a plain one."""
        if self.is_bf16:
            return 2
        code = 0.5 if self.format is Format.INT4 else 1
        return code + (4 if self.format is Format.FP8 else 2) / self.group


BF16, INT8, INT4 = Coding(), Coding(Format.INT8, 64), Coding(Format.INT4, 32)
COMPACT = Coding(Format.COMPACT)
