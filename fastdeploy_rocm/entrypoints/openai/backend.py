"""The engine's process and the service in front of it, from loading to the end."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.admission import ModelFiles

from .engine_client import EngineClient, Generation
from .errors import ApiError
from .metrics import Metrics
from .protocol import Object
from .replies import Reply
from .service import Service
from .settings import ReplyConfig


class Backend:
    """Make it within the event loop."""

    def __init__(self, config: EngineConfig, options: ReplyConfig, files: ModelFiles) -> None:
        self.config, self._options, self._files = config, options, files
        self.metrics = Metrics()
        self.engine = EngineClient(config, self.metrics)
        self._service: Service | None = None

    @staticmethod
    def read_files(config: EngineConfig) -> ModelFiles:
        return ModelFiles.read(config, Checkpoint.open(config.model, config.revision))

    @property
    def service(self) -> Service:
        if self._service is None:
            raise ApiError(503, "the model is still loading")
        return self._service

    @property
    def is_healthy(self) -> bool:
        return self._service is not None and self.engine.is_healthy

    async def run[T](self, once_loaded: Callable[[str], Awaitable[T]]) -> T:
        """Calls `once_loaded(device)`. Raises ValueError, with the cause, if the engine ends."""

        async def work() -> T:
            ready = await self.engine.ready()
            self._service = await asyncio.to_thread(
                Service, self.config, self._options, self._files, ready
            )
            return await once_loaded(ready.device)

        engine, task = asyncio.ensure_future(self.engine.run()), asyncio.ensure_future(work())
        try:
            await asyncio.wait((engine, task), return_when=asyncio.FIRST_COMPLETED)
            if engine.done():
                engine.result()
            return task.result()
        finally:
            engine.cancel()
            task.cancel()
            await asyncio.gather(engine, task, return_exceptions=True)
            self.engine.close()

    async def whole(self, reply: Reply) -> Object:
        with self.engine.generate(reply.requests, reply.constraint_field) as generation:
            return await collect(reply, generation)


async def off_loop_if[Result](
    is_bulky: bool, work: Callable[..., Result], *arguments: Any
) -> Result:
    """Long work goes to a thread, so that streams and health checks go on meanwhile."""
    return await asyncio.to_thread(work, *arguments) if is_bulky else work(*arguments)


async def collect(reply: Reply, generation: Generation) -> Object:
    async for outputs in generation:
        for output in outputs:
            await off_loop_if(reply.is_bulky, reply.add, output)
    return reply.whole()
