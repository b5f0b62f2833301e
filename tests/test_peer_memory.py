"""Memory shared between processes, on the CPU and on stand-in GPUs."""

import ctypes
import gc
import os
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from standin.child import count, hip
from standin.ranks import Rank, run_on_ranks

from fastdeploy_rocm.model_executor import ops

ROW = 256
kept_until_exit = []


def row_of(writer, owner):
    return np.random.default_rng([writer, owner]).integers(1, 256, ROW, np.uint8)


def write_to_every_peer(me, device):
    size = me.size * ROW + 12
    mine, handle = ops.share_memory(device, size)
    assert len(handle) == ops.HANDLE_BYTES
    assert ops.device_of(mine) is device
    assert (
        mine.view("int32")[ROW // 4 :].data_ptr() == mine[ROW:].data_ptr() == mine.data_ptr() + ROW
    )
    # Nothing waits for this rank's stream from here until its peers have written.
    memories = [
        mine if owner == me.rank else ops.open_memory(device, theirs, size)
        for owner, theirs in enumerate(me.gather(handle))
    ]
    for turn in reversed(range(me.size)):
        if turn == me.rank:
            for owner, memory in enumerate(memories):
                ops.upload(memory[me.rank * ROW :], row_of(me.rank, owner))
            device.synchronize()
        me.gather()
    rows = np.stack([row_of(writer, me.rank) for writer in range(me.size)])
    assert_array_equal(ops.to_array(mine), np.append(rows, np.zeros(12, np.uint8)))

    table = mine.view("bfloat16")[ROW // 2 : me.size * ROW // 2].reshape([me.size - 1, -1])
    last = device.fetch(ops.share_array(np.array([me.size - 2], np.int32)))
    assert_array_equal(ops.to_array(ops.take_rows(table, last).view("uint8")), rows[-1:])
    return memories, handle


def check_lifetimes(me, gpu):
    memories, handle = write_to_every_peer(me, gpu)
    with pytest.raises(OSError, match="invalid device context"):
        ops.open_memory(gpu, handle, ROW)
    with pytest.raises(OSError, match="another kind of device"):
        ops.open_memory(ops.cpu(), handle, ROW)
    part = memories[me.rank][ROW:]
    exported = ctypes.create_string_buffer(64)
    assert hip().hipIpcGetMemHandle(exported, ctypes.c_void_p(part.data_ptr())) != 0
    hip().hipGetLastError()

    free = gpu.free_memory()
    del memories
    assert count("hipIpcCloseMemHandle") == me.size - 1
    assert gpu.free_memory() == free
    handles = me.gather(handle)
    del part
    assert gpu.free_memory() == free + me.size * ROW + 12
    me.gather()
    with pytest.raises(OSError, match="invalid argument"):
        ops.open_memory(gpu, handles[me.rank - 1], ROW)


def check_shortcomings(gpu):
    free = gpu.free_memory()
    with pytest.raises(OSError, match="no room"):
        ops.share_memory(gpu, free + 1)
    os.environ["STANDIN_NO_IPC"] = "1"
    with pytest.raises(OSError, match="invalid argument"):
        ops.share_memory(gpu, ROW)
    del os.environ["STANDIN_NO_IPC"]
    assert gpu.free_memory() == free
    assert hip().hipGetLastError() == 0


def sharing_ranks():
    me, gpu = Rank(), ops.find_gpu()
    with gpu.unverified():
        check_lifetimes(me, gpu)
        check_shortcomings(gpu)
        os.environ["STANDIN_NO_UNCACHED"] = "1"
        kept_until_exit.extend(write_to_every_peer(me, device) for device in (gpu, ops.cpu()))


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_write_into_each_other(size, tmp_path):
    assert run_on_ranks(sharing_ranks, size, tmp_path) == ""


def descriptors():
    gc.collect()
    return set(os.listdir("/proc/self/fd"))


def descriptor_in(handle):
    return struct.unpack_from("<i", handle, 20)[0]


def test_host_memory_is_taken_as_it_is_written_and_given_back():
    before = descriptors()
    memory, handle = ops.share_memory(ops.cpu(), 1 << 32)
    other = ops.open_memory(ops.cpu(), handle, 1 << 32)
    ops.upload(other, np.array([7], np.uint8), 1 << 31)
    assert ctypes.string_at(memory.data_ptr() + (1 << 31), 2) == b"\7\0"
    assert os.fstat(descriptor_in(handle)).st_blocks * 512 <= 4 << 20
    del memory, other
    assert descriptors() == before


def test_a_handle_never_opens_another_file(tmp_path):
    memory, handle = ops.share_memory(ops.cpu(), ROW)
    del memory
    with pytest.raises(FileNotFoundError):
        ops.open_memory(ops.cpu(), handle, ROW)
    memory, successor = ops.share_memory(ops.cpu(), ROW)
    assert descriptor_in(successor) == descriptor_in(handle)
    with pytest.raises(OSError, match="gone, or on another host"):
        ops.open_memory(ops.cpu(), handle, ROW)
    del memory
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(ROW)
        assert file.fileno() == descriptor_in(handle)
        with pytest.raises(OSError, match="gone, or on another host"):
            ops.open_memory(ops.cpu(), handle, ROW)


def test_bad_sizes_and_handles_are_refused():
    _memory, handle = ops.share_memory(ops.cpu(), ROW)
    with pytest.raises(ValueError, match="must be positive"):
        ops.share_memory(ops.cpu(), 0)
    with pytest.raises(ValueError, match=f"of the {ROW} that the peer shares"):
        ops.open_memory(ops.cpu(), handle, ROW + 1)
    with pytest.raises(ValueError, match="a memory handle has"):
        ops.open_memory(ops.cpu(), handle[1:], ROW)
