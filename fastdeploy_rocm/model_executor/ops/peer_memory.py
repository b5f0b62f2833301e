"""Memory that other processes on this host write into.

To cut it into typed parts, call `.view(dtype)` on the whole and slice after: Paddle's view of a
slice starts at the wrong byte when the element size changes.
"""

import errno
import mmap
import os
import secrets
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.host import format_bytes

from .device import Device
from .library import run_op
from .tensors import share_array

_HANDLE = struct.Struct("<?7xQ64s")  # on a GPU?, size, HIP's handle or a _FILE
_FILE = struct.Struct("<ii16s")  # process, descriptor, the random part of the file's name
HANDLE_BYTES = _HANDLE.size


def share_memory(device: Device, size: int) -> tuple[Tensor, bytes]:
    """Zeros, uint8 [size], and the handle by which peers open them. Keep it until they drop theirs.

    Raises OSError if the system cannot share that much memory of this device.
    """
    if size <= 0:
        raise ValueError(f"the size of shared memory must be positive; got {size}")
    if device.is_gpu:
        with _shortage_as_os_error(size):
            memory, exported = run_op("fd_share_memory", device.like, size)
        key = exported.numpy().tobytes()
    else:
        memory, key = _share_file(size)
    return memory, _HANDLE.pack(device.is_gpu, size, key)


def open_memory(device: Device, handle: bytes, size: int) -> Tensor:
    """The first bytes of another process's shared memory, uint8 [size], for ops on `device`.

    Raises OSError if the memory is out of this process's reach.
    """
    if len(handle) != HANDLE_BYTES:
        raise ValueError(f"a memory handle has {HANDLE_BYTES} bytes; got {len(handle)}")
    on_gpu, shared, key = _HANDLE.unpack(handle)
    if not 0 < size <= shared:
        raise ValueError(f"cannot open {size} bytes of the {shared} that the peer shares")
    if on_gpu != device.is_gpu:
        raise OSError("the peer's memory is on another kind of device")
    if not on_gpu:
        return _open_file(key, size)
    exported = share_array(np.frombuffer(bytearray(key), np.uint8))
    with _shortage_as_os_error(size):
        return run_op("fd_open_memory", device.like, exported, size)[0]


@contextmanager
def _shortage_as_os_error(size: int) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise OSError(errno.ENOMEM, f"the GPU has no room to share {format_bytes(size)}") from None


@contextmanager
def _descriptor(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _file_name(token: bytes) -> str:
    return f"fastdeploy_rocm-{token.hex()}"


def _share_file(size: int) -> tuple[Tensor, bytes]:
    token = secrets.token_bytes(16)
    descriptor = os.memfd_create(_file_name(token))
    try:
        os.ftruncate(descriptor, size)
        pages = mmap.mmap(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    weakref.finalize(pages, os.close, descriptor).atexit = False
    return share_array(np.frombuffer(pages, np.uint8)), _FILE.pack(os.getpid(), descriptor, token)


def _open_file(key: bytes, size: int) -> Tensor:
    process, number, token = _FILE.unpack_from(key)
    # On another host or in another PID namespace these numbers mean some other file. O_PATH holds
    # on to it without opening it, so that the file whose name is checked is the one mapped.
    with _descriptor(f"/proc/{process}/fd/{number}", os.O_PATH) as held:
        path = f"/proc/self/fd/{held}"
        if os.readlink(path) != f"/memfd:{_file_name(token)} (deleted)":
            raise OSError("the peer's memory is gone, or on another host or in another container")
        with _descriptor(path, os.O_RDWR) as descriptor:
            return share_array(np.frombuffer(mmap.mmap(descriptor, size), np.uint8))
