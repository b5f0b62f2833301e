"""paddle.distributed through the plugin: two ranks on loopback, over the stand-in RCCL."""

import os
import socket
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle.device.cuda.graphs import CUDAGraph
from standin import runtime
from standin.child import count, finish, start


def run_ranks(body, **variables):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{unused.getsockname()[1]}"
    variables |= {
        "PADDLE_DISTRI_BACKEND": "xccl",
        "PADDLE_MASTER": master,
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": f"{master},{master}",
        "PADDLE_CURRENT_ENDPOINT": master,
    }
    ranks = [
        start(body, devices=2, FLAGS_selected_rocms=rank, PADDLE_TRAINER_ID=rank, **variables)
        for rank in "01"
    ]
    return finish(*ranks)


def join():
    dist.init_parallel_env()
    return dist.get_rank()


def values(rank, dtype="int32"):
    return (np.array([[1, 8], [3, 2], [5, 5], [0, 7]]) + rank * np.array([4, -2])).astype(dtype)


def bfloat16(array):
    return (array.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def check_reductions(rank):
    for op, expected in [
        (dist.ReduceOp.SUM, np.add),
        (dist.ReduceOp.PROD, np.multiply),
        (dist.ReduceOp.MAX, np.maximum),
        (dist.ReduceOp.MIN, np.minimum),
    ]:
        for dtype in ("int8", "uint8", "int32", "int64", "float32", "float64", "bool"):
            x = paddle.to_tensor(values(rank, dtype))
            dist.all_reduce(x, op)
            assert x.numpy().tobytes() == expected(values(0, dtype), values(1, dtype)).tobytes()
    total = values(0) + values(1)

    x = paddle.to_tensor(bfloat16(values(rank)))
    dist.all_reduce(x)
    assert_array_equal(x.numpy(), bfloat16(total))

    x = paddle.to_tensor(values(rank))
    dist.reduce(x, dst=1)
    assert_array_equal(x.numpy(), total if rank == 1 else values(0))

    half = paddle.empty([2, 2], "int32")
    dist.stream.reduce_scatter(half, paddle.to_tensor(values(rank)))
    assert_array_equal(half.numpy(), total[2 * rank : 2 * rank + 2])

    with pytest.raises(OSError, match="ncclAllReduce failed: invalid argument"):
        dist.all_reduce(paddle.to_tensor(values(rank, "float16")))


def check_movement(rank):
    for dtype in ("uint8", "int16", "float32", "int64"):
        mine, theirs = values(rank, dtype), values(1 - rank, dtype)
        x = paddle.to_tensor(mine)
        dist.broadcast(x, src=1)
        assert_array_equal(x.numpy(), values(1, dtype))

        both = paddle.empty([8, 2], dtype)
        dist.stream.all_gather(both, paddle.to_tensor(mine))
        assert_array_equal(both.numpy(), np.concatenate([values(0, dtype), values(1, dtype)]))

        x, y = paddle.to_tensor(mine), paddle.empty([4, 2], dtype)
        for sender in (0, 1):
            if rank == sender:
                dist.send(x, dst=1 - rank)
            else:
                dist.recv(y, src=1 - rank)
        assert_array_equal(y.numpy(), theirs)


def check_all_to_all(rank):
    for rows in (np.array([[1, 3], [2, 2]]), np.array([[4, 0], [3, 1]])):  # [sender, receiver]
        pieces = [np.split(values(sender), [rows[sender, 0]])[rank] for sender in (0, 1)]
        for on_main_stream in (False, True):
            x, y = paddle.to_tensor(values(rank)), paddle.empty([rows[:, rank].sum(), 2], "int32")
            waits = count("waits")
            dist.stream.alltoall_single(
                y, x, rows[:, rank].tolist(), rows[rank].tolist(), use_calc_stream=on_main_stream
            )
            assert count("waits") == waits or not on_main_stream
            assert_array_equal(y.numpy(), np.concatenate(pieces))


def check_replay(rank):
    x, both = paddle.to_tensor(values(rank)), paddle.empty([8, 2], "int32")
    graph = CUDAGraph()
    graph.capture_begin()
    dist.stream.all_gather(both, x, use_calc_stream=True)
    graph.capture_end()
    for step in (1, 2):
        x.copy_(paddle.to_tensor(values(rank) * step), False)
        graph.replay()
        assert_array_equal(both.numpy(), np.concatenate([values(0), values(1)]) * step)


def every_collective():
    rank = join()
    assert str(paddle.empty([1]).place) == f"Place(rocm:{rank})"
    check_reductions(rank)
    check_movement(rank)
    check_all_to_all(rank)
    check_replay(rank)


def test_two_ranks_run_every_collective():
    assert "fastdeploy_rocm:" not in run_ranks(every_collective)


def both_send_first():
    rank = join()
    x, y = paddle.to_tensor(values(rank)), paddle.empty([4, 2], "int32")
    dist.all_reduce(x)
    x.numpy()
    os.environ["STANDIN_DEADLINE"] = "1"
    dist.stream.send(x, dst=1 - rank, use_calc_stream=True)
    dist.stream.recv(y, src=1 - rank, use_calc_stream=True)
    with pytest.raises(OSError, match="launch failure"):
        y.numpy()


def test_sends_that_wait_for_each_other_fail():
    assert "deadlock" in run_ranks(both_send_first)


def reduce_without_rccl():
    # Only the first rank gets as far as RCCL: the others wait for its id.
    rank, store = join(), paddle.base.core.create_or_get_global_tcp_store()
    if rank == 1:
        store.set("joined", "yes")
        return
    store.wait("joined")
    with pytest.raises(OSError, match=r"collectives need RCCL: .*librccl\.so\.1 is too old"):
        dist.all_reduce(paddle.to_tensor(values(rank)))


def test_an_unusable_rccl_is_a_clear_error(tmp_path):
    hip = Path(runtime.environment()["ROCM_PATH"], "lib", "libamdhip64.so")
    (tmp_path / "lib").mkdir()
    for name in (hip.name, "librccl.so.1"):
        (tmp_path / "lib" / name).symlink_to(hip)
    run_ranks(reduce_without_rccl, ROCM_PATH=str(tmp_path))
