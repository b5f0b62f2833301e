"""The rocm device plugin, over the stand-in HIP runtime."""

import atexit
import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.device.cuda.graphs import CUDAGraph
from standin import runtime
from standin.child import count, finish, hip, in_child, probe, start

VALUES = np.arange(120, dtype=np.int32).reshape(4, 5, 6)
MIB = 1 << 20


def assert_holds(tensor, expected):
    assert_array_equal(tensor.cpu().numpy(), expected)


@in_child()
def test_tensors_go_to_the_device_and_back():
    for dtype in ("bool", "uint8", "int16", "int64", "float16", "float32", "complex128"):
        x = paddle.to_tensor(VALUES.astype(dtype))
        assert str(x.place) == "Place(rocm:0)"
        assert_holds(x, VALUES.astype(dtype))
        assert_holds(x[1:3], VALUES[1:3].astype(dtype))
    assert paddle.empty([0, 3]).numpy().shape == (0, 3)

    host = paddle.to_tensor(VALUES, place="cpu")
    for blocking in (True, False):
        x, y = paddle.empty([4, 5, 6], "int32"), paddle.to_tensor(-VALUES)
        x.copy_(host, blocking)
        y[1:2].copy_(x[3:4], blocking)
        assert_holds(y, np.stack([-VALUES[0], VALUES[3], -VALUES[2], -VALUES[3]]))

    assert_array_equal(probe("download", probe("copy", x)).numpy(), VALUES)
    assert [count(f) for f in ("hipHostMalloc", "hipLaunchHostFunc", "hipHostFree")] == [1, 1, 1]


@in_child()
def test_strided_views_reach_an_op_contiguous():
    views = [
        lambda x: x[:, 1:4],
        lambda x: x[1:, 1:4, 2:5],
        lambda x: x[:, :, 3],
        lambda x: x[::2, ::2, ::2],
        lambda x: x[::-1, :, 1:2],
        lambda x: x.transpose([2, 0, 1]),
        lambda x: x.transpose([1, 0, 2]),
    ]
    for dtype in ("uint8", "uint16", "float32", "int64"):  # Paddle reads uint16 as bfloat16.
        values = VALUES.astype(dtype)
        x = paddle.to_tensor(values)
        for view in views:
            assert not view(x).is_contiguous()
            assert_holds(probe("copy", view(x)), view(values))
    for strides in ([0, 1], [1, 0], [2, 1]):
        expected = np.lib.stride_tricks.as_strided(values, [3, 4], [8 * s for s in strides])
        assert_holds(probe("copy", x.as_strided([3, 4], strides)), expected)

    copies, waits = count("hipMemcpy2DAsync"), count("waits")
    x[:, :, 1:4].contiguous()
    assert (count("hipMemcpy2DAsync"), count("waits")) == (copies + 1, waits)


@in_child()
def test_full_fills_every_type_without_waiting():
    for dtype in ("bool", "uint8", "int16", "int64", "float16", "float32", "complex128"):
        for shape, value in [([], 3), ([0, 2], 3), ([3, 7], 0), ([3, 7], 3)]:
            waits = count("waits")
            x = paddle.full(shape, value, dtype)
            assert count("waits") == waits
            assert_array_equal(x.numpy(), np.full(shape, value, dtype), strict=True)


@in_child()
def test_add_broadcasts_and_works_in_place():
    values = VALUES.astype(np.float32)
    x = paddle.to_tensor(values)
    assert_holds(x[:, 1:3] + x[0, 0], values[:, 1:3] + values[0, 0])
    assert (x[:0] + x[0]).shape == [0, 5, 6]
    x[1].add_(x[2])
    values[1] += values[2]
    assert_holds(x, values)


@in_child(FLAGS_enable_api_kernel_fallback="1")
def test_training_gives_what_it_does_on_the_cpu():
    def train(device, optimizer_type):
        paddle.set_device(device)
        values = np.sin(VALUES, dtype=np.float32)
        layer = paddle.nn.Linear(6, 5)
        layer.weight.set_value(values[0].T.copy())
        optimizer = optimizer_type(0.1, parameters=layer.parameters())
        for _ in range(3):
            for batch in map(paddle.to_tensor, values):
                y = layer(batch)
                (y * y + layer(batch)).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            assert_holds(layer.weight.grad, 0)
        return layer.weight.numpy()

    for kind in (paddle.optimizer.SGD, paddle.optimizer.Adam):
        assert_allclose(train("rocm", kind), train("cpu", kind), atol=1e-5)


@in_child()
def test_events_order_streams():
    x = paddle.to_tensor(VALUES)
    main = paddle.device.current_stream()
    side = paddle.device.Stream()
    event = paddle.device.Event()
    with paddle.device.stream_guard(side):
        y = probe("copy", x)
    event.record(side)
    assert not event.query()
    assert not side.query()
    assert hip().hipGetLastError() == 0

    too_early = probe("copy", y)
    main.wait_event(event)
    in_time = probe("copy", y)
    assert_holds(too_early, np.full_like(VALUES, -1))
    assert_holds(in_time, VALUES)
    assert event.query()

    for wait in (event.synchronize, side.synchronize, paddle.device.synchronize):
        with paddle.device.stream_guard(side):
            y = probe("copy", x)
        event.record(side)
        assert not side.query()
        wait()
        assert side.query()


@in_child(devices=2, STANDIN_MEMORY=str(64 * MIB))
def test_hooks_pick_the_device_on_any_thread():
    def free_bytes(device):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        hip().hipSetDevice(device)
        hip().hipMemGetInfo(ctypes.byref(free), ctypes.byref(total))
        return free.value

    def upload(device):
        return paddle.to_tensor(np.ones(MIB, np.uint8), place=paddle.CustomPlace("rocm", device))

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        kept = [first.submit(upload, 1).result(), second.submit(upload, 1).result()]
        assert [first.submit(free_bytes, d).result() for d in (0, 1)] == [64 * MIB, 62 * MIB]
    assert_holds(kept[1], 1)

    pending = probe("copy", paddle.to_tensor(VALUES, place=paddle.CustomPlace("rocm", 0)))
    moved = pending.to("rocm:1")
    assert str(moved.place) == "Place(rocm:1)"
    assert_holds(moved, VALUES)


@in_child(STANDIN_MEMORY=str(64 * MIB))
def test_running_out_of_memory_is_a_memory_error():
    cached = paddle.empty([40 * MIB], "uint8")
    with pytest.raises(MemoryError, match="rocm:0"):
        paddle.empty([50 * MIB], "uint8")
    assert hip().hipGetLastError() == 0, "the next kernel launch would report it"
    del cached
    assert paddle.device.memory_reserved() == 40 * MIB
    paddle.empty([50 * MIB], "uint8")
    paddle.device.empty_cache()
    assert paddle.device.memory_reserved() == 0


@in_child()
def test_a_failure_names_the_call_and_the_reason():
    x = paddle.to_tensor(VALUES)
    hip().standin_fault(b"on purpose")
    with pytest.raises(OSError, match="hipStreamSynchronize failed: unspecified launch failure"):
        x.numpy()
    with pytest.raises(OSError, match="hipStreamQuery failed: unspecified launch failure"):
        paddle.device.current_stream().query()


@in_child()
def test_graphs_share_a_pool_and_replay_without_waiting():
    x = paddle.to_tensor(VALUES)
    probe("copy", x)
    graphs, outputs = [], []
    for rows in (4, 2):
        graphs.append(CUDAGraph(pool_id=7))
        allocations = count("hipMalloc")
        graphs[-1].capture_begin()
        temporary = probe("copy", x[:rows])
        outputs.append(probe("copy", temporary[:, 1:3]))
        del temporary
        graphs[-1].capture_end()
        if rows == 4:
            assert count("hipMalloc") > allocations
    assert count("hipMalloc") == allocations, "the second graph fits in what the first let go"
    assert_holds(outputs[0], -1)  # Capture runs nothing.

    paddle.device.empty_cache()
    bystanders = [paddle.to_tensor(VALUES) for _ in range(4)]
    for step in (1, 2):
        for graph, output in zip(graphs, outputs, strict=True):
            x.copy_(paddle.to_tensor(VALUES + step), False)
            waits = count("waits")
            graph.replay()
            assert count("waits") == waits
            assert_holds(output, VALUES[: len(output), 1:3] + step)
    for bystander in bystanders:
        assert_holds(bystander, VALUES)

    del output, outputs
    reserved = paddle.device.memory_reserved()
    graphs[0].reset()
    assert paddle.device.memory_reserved() == reserved
    graphs[1].reset()
    assert paddle.device.memory_reserved() < reserved


@in_child()
def test_capture_allows_other_threads_to_wait_but_not_its_own():
    x, side = paddle.to_tensor(VALUES), paddle.device.Stream()
    graph = CUDAGraph()
    graph.capture_begin()
    with ThreadPoolExecutor(1) as other:
        other.submit(side.synchronize).result()
    with pytest.raises(OSError, match=r"hipStreamSynchronize failed: .* when stream is capturing"):
        x.numpy()
    with pytest.raises(OSError, match="hipStreamEndCapture failed"):
        graph.capture_end()


@in_child()
def test_what_is_still_alive_at_exit_does_no_harm():
    x, graph = paddle.to_tensor(VALUES), CUDAGraph()
    graph.capture_begin()
    y = probe("copy", x)
    graph.capture_end()
    graph.replay()
    stream, event = paddle.device.Stream(), paddle.device.Event()
    event.record(stream)
    globals()["alive"] = (x, y, graph, stream, event)
    # Paddle's own exit handler drops the device, and a graph destroyed after that aborts.
    atexit.register(graph.reset)


def compute_on_the_cpu():
    assert paddle.device.get_all_custom_device_type() == ["rocm"]
    assert paddle.device.get_available_custom_device() == []
    assert paddle.get_device() == "cpu"
    assert (paddle.ones([2]) + 1).tolist() == [2, 2]


@pytest.mark.parametrize("rocm", ["absent", "broken", "without a GPU"])
def test_without_a_gpu_the_plugin_is_idle_and_silent(rocm, tmp_path):
    # These hide the GPUs of a machine that has ROCm.
    variables = {"HIP_VISIBLE_DEVICES": "-1", "ROCR_VISIBLE_DEVICES": "-1"}
    if rocm != "without a GPU":
        variables["ROCM_PATH"] = str(tmp_path)
    if rocm == "broken":
        (tmp_path / "lib").mkdir()
        (tmp_path / "lib" / "libamdhip64.so.7").write_text("not a library")
    output = finish(start(compute_on_the_cpu, devices=0, **variables))
    # Paddle prints these two before it opens any plugin.
    unavoidable = ("ENV [CUSTOM_DEVICE_ROOT]", "Try loading custom device libs")
    assert [line for line in output.splitlines() if not any(u in line for u in unavoidable)] == []


def test_a_library_that_does_not_load_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "CACHE", tmp_path / "cache")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    source = tmp_path / "why.cc"
    source.write_text("""
        #include "device/library.h"
        extern "C" const char* why() {
          static std::string error;
          error = fd::RocmLibrary({"libfd_sample.so.2", "libfd_sample.so"}, RTLD_NOW).error();
          return error.c_str();
        }""")
    library = runtime.compile_cached("why.so", [source], [f"-I{runtime.CUSTOM_OPS}"])
    why = ctypes.CDLL(str(library)).why
    why.restype = ctypes.c_char_p

    assert why().startswith(b"libfd_sample.so is not in $ROCM_PATH/lib")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libfd_sample.so.2").write_text("not a library")
    assert why().startswith(b"cannot load " + bytes(tmp_path / "lib" / "libfd_sample.so.2"))
    (tmp_path / "lib" / "libfd_sample.so").symlink_to(library)
    assert why() == b""
