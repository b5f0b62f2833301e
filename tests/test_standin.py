"""The stand-in HIP runtime catches the mistakes that it is there to catch."""

import ctypes
import signal
from ctypes import byref, c_size_t, c_void_p

import pytest
from standin import runtime
from standin.child import count, finish, hip, in_child, start

TO_DEVICE, TO_HOST = 1, 2
NON_BLOCKING = THREAD_LOCAL = 1
INVALID_VALUE, NOT_READY, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, UNJOINED = 1, 600, 900, 901, 904
SIZE = 256
Kernel = ctypes.CFUNCTYPE(None, c_void_p)


def create(function, *arguments):
    handle = c_void_p()
    assert getattr(hip(), function)(byref(handle), *arguments) == 0
    return handle


def copy(to, source, kind, stream, size=SIZE):
    return hip().hipMemcpyAsync(to, source, c_size_t(size), kind, stream)


def run_kernel(body):
    kernel = Kernel(lambda _: body())
    assert hip().standin_launch(None, kernel, None, c_size_t(0)) == 0
    assert hip().hipDeviceSynchronize() == 0


def read_on_the_host():
    memory = create("hipMalloc", c_size_t(SIZE))
    run_kernel(lambda: print(ctypes.string_at(memory, SIZE) == b"\xff" * SIZE, flush=True))
    ctypes.string_at(memory, 1)


def read_past_the_end():
    memory = create("hipMalloc", c_size_t(SIZE))
    run_kernel(lambda: print(ctypes.string_at(memory, SIZE) == b"\xff" * SIZE, flush=True))
    run_kernel(lambda: ctypes.string_at(memory.value + SIZE, 1))


@pytest.mark.parametrize("mistake", [read_on_the_host, read_past_the_end])
def test_a_stray_access_is_fatal(mistake):
    assert finish(start(mistake), status=-signal.SIGSEGV).startswith("True")


@in_child()
def test_a_missing_wait_shows():
    stream = create("hipStreamCreateWithFlags", NON_BLOCKING)
    memory = create("hipMalloc", c_size_t(SIZE))
    source, result = (create("hipHostMalloc", c_size_t(SIZE), 0) for _ in range(2))
    ctypes.memset(source, 1, SIZE)
    assert copy(memory, source, TO_DEVICE, stream) == 0
    ctypes.memset(source, 2, SIZE)
    assert copy(result, memory, TO_HOST, stream) == 0
    assert hip().hipStreamSynchronize(None) == 0
    assert ctypes.string_at(result, 1) == b"\xff"
    assert hip().hipStreamSynchronize(stream) == 0
    assert ctypes.string_at(result, 1) == b"\x02"
    assert count("waits") == 2

    assert copy(memory, b"\x03" * SIZE, TO_DEVICE, stream) == 0
    assert count("waits") == 3, "a copy from pageable memory may block"
    polls = [hip().hipStreamQuery(stream) for _ in range(100)]
    assert (polls[0], polls[-1]) == (NOT_READY, 0)
    assert copy(result, memory, TO_HOST, stream, SIZE + 1) == INVALID_VALUE
    assert copy(result, memory, TO_DEVICE, stream) == INVALID_VALUE


@in_child()
def test_capture_keeps_to_hips_rules():
    main, side = (create("hipStreamCreateWithFlags", NON_BLOCKING) for _ in range(2))
    event, memory = create("hipEventCreateWithFlags", 0), create("hipMalloc", c_size_t(SIZE))
    graph = c_void_p()
    for forbidden in (
        lambda: hip().hipMalloc(byref(c_void_p()), c_size_t(SIZE)),
        lambda: hip().hipFree(memory),
        lambda: hip().hipStreamSynchronize(side),
        hip().hipDeviceSynchronize,
    ):
        assert hip().hipStreamBeginCapture(main, THREAD_LOCAL) == 0
        assert forbidden() == CAPTURE_UNSUPPORTED
        assert hip().hipStreamEndCapture(main, byref(graph)) == CAPTURE_INVALIDATED

    for joins in (False, True):
        hip().hipStreamBeginCapture(main, THREAD_LOCAL)
        hip().hipEventRecord(event, main)
        hip().hipStreamWaitEvent(side, event, 0)
        hip().hipMemsetAsync(memory, 0, c_size_t(SIZE), side)
        if joins:
            hip().hipEventRecord(event, side)
            hip().hipStreamWaitEvent(main, event, 0)
        assert hip().hipStreamEndCapture(main, byref(graph)) == (0 if joins else UNJOINED)


def test_a_library_is_rebuilt_when_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "CACHE", tmp_path / "cache")
    source, header = tmp_path / "a source.cc", tmp_path / "a header.h"
    source.write_text('#include "a header.h"\nextern "C" int answer() { return kAnswer + EXTRA; }')

    def build(answer, extra):
        header.write_text(f"constexpr int kAnswer = {answer};")
        library = runtime.compile_cached("answer.so", [source], [f"-DEXTRA={extra}"])
        assert ctypes.CDLL(str(library)).answer() == answer + extra
        return library.stat().st_mtime_ns

    first = build(1, 0)
    build(2, 0)
    build(2, 10)
    assert build(1, 0) == first
