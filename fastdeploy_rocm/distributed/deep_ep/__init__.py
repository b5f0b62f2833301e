"""DeepEP's interface for sending tokens to their experts and back, on the CPU and on ROCm."""

from .buffer import Buffer
from .config import Config, EventOverlap

__all__ = ["Buffer", "Config", "EventOverlap"]
