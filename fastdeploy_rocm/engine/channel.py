"""How this package's processes are started and talk: MessagePack after a length."""

import select
import socket
import struct
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import msgspec

LENGTH = struct.Struct("<Q")


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Failed(Message):
    message: str


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def explain(error: BaseException) -> str:
    """The text of `Failed`. A fault of our own also leaves its traceback on the terminal."""
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    if isinstance(error, MemoryError):
        return "too little memory"
    traceback.print_tb(error.__traceback__)
    return f"the engine raised {type(error).__name__}: {error}"


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module of the package that this process imported, wherever it is started from."""
    boot = (
        f"module = {module!r}; import runpy, sys; "  # first, where ps shows it
        f"sys.path[:] = {list(map(str, sys.path))!r}; runpy.run_module(module, run_name='__main__')"
    )
    return [sys.executable, "-c", boot, *arguments]


class Channel:
    """Messages over a blocking socket. Any thread may send."""

    def __init__(self, connection: socket.socket, expected: Any) -> None:
        self.socket, self._lock = connection, threading.Lock()
        self._decoder = msgspec.msgpack.Decoder(expected)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        with suppress(OSError):
            while rest and (count := self.socket.recv_into(rest)):
                rest = rest[count:]
        if rest:
            raise EOFError
        return data

    def receive(self, limit: int = sys.maxsize) -> Any:
        """Raises EOFError if the connection has ended, or the message is longer than `limit`."""
        (size,) = LENGTH.unpack(self._read(LENGTH.size))
        if size > limit:
            raise EOFError
        return self._decoder.decode(self._read(size))

    def send(self, message: Message) -> None:
        """A connection that has ended is for its reader to notice."""
        with self._lock, suppress(OSError):
            self.socket.sendall(frame(message))

    def is_readable(self, seconds: float = 0) -> bool:
        waiter = select.poll()
        waiter.register(self.socket, select.POLLIN)
        return bool(waiter.poll(1000 * seconds))
