"""Lets code that has no engine at hand free and remake its buffer."""

from typing import Any, ClassVar


class DeepEPBufferManager:
    """Frees and remakes the buffer of the latest engine."""

    _engine: ClassVar[Any] = None

    @classmethod
    def set_engine(cls, engine: Any) -> None:
        cls._engine = engine

    @classmethod
    def clear_buffer(cls) -> None:
        if cls._engine is not None:
            cls._engine.clear_deep_ep_buffer()

    @classmethod
    def recreate_buffer(cls) -> None:
        if cls._engine is not None:
            cls._engine.create_deep_ep_buffer()
