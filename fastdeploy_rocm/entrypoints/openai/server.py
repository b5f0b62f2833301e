"""Listens, loads, serves and drains."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
import uvloop

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.admission import ModelFiles

from .app import Guard, create_app
from .backend import Backend
from .settings import ServerConfig

# A client that takes none of its reply for this long is dropped, and frees its place in the queue.
STALLED_MILLISECONDS = 300_000
# Longer than clients and proxies keep an idle connection, or they would reuse one as it closes.
KEEP_ALIVE_SECONDS = 75


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ValueError(f"cannot listen on {host}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_MILLISECONDS)
    return listener


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are handled in `_serve`."""
        yield


def serve(engine: EngineConfig, config: ServerConfig, notify: Callable[[str], None]) -> None:
    """Returns after a signal and the drain. Raises ValueError if the engine fails."""
    with ExitStack() as stack:
        ports = [config.port, *{config.metrics_port or config.port} - {config.port}]
        listeners = [stack.enter_context(_listen(config.host, port)) for port in ports]
        if (
            not config.api_key
            and not ipaddress.ip_address(listeners[0].getsockname()[0]).is_loopback
        ):
            notify(f"anyone who can reach {config.host} may use this server; set --api-key")
        uvloop.run(_serve(engine, config, Backend.read_files(engine), listeners, notify))


async def _serve(
    engine: EngineConfig,
    config: ServerConfig,
    files: ModelFiles,
    listeners: list[socket.socket],
    notify: Callable[[str], None],
) -> None:
    loop, backend = asyncio.get_running_loop(), Backend(engine, config, files)
    host, port = listeners[0].getsockname()[:2]
    # h11 bounds the size of headers, which httptools does not.
    http = _Uvicorn(
        uvicorn.Config(
            Guard(create_app(backend, config), config, port),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            backlog=4096,
        )
    )

    def end_requests() -> None:
        backend.engine.refuse_all("the server is shutting down")
        loop.call_later(1, setattr, http, "force_exit", True)
        # Closed too, since an event loop may wait for them.
        for connection in list(http.server_state.connections):
            loop.call_later(1, connection.transport.abort)

    def drain() -> None:
        """A second signal does not wait."""
        loop.call_later(0 if http.should_exit else config.timeout_graceful_shutdown, end_requests)
        http.should_exit = True

    async def announce(device: str) -> None:
        address = f"[{host}]" if ":" in host else host
        notify(f"serving {backend.service.model_name} on {device} at http://{address}:{port}")
        await asyncio.Event().wait()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, drain)
    serving = asyncio.ensure_future(http.serve(listeners))
    running = asyncio.ensure_future(backend.run(announce))
    await asyncio.wait((serving, running), return_when=asyncio.FIRST_COMPLETED)
    if running.done():
        http.should_exit = True
        end_requests()
        await serving
        running.result()
    running.cancel()
    await asyncio.wait([running])
    serving.result()
