"""paddle.distributed through the plugin: ranks on loopback, over the stand-in RCCL."""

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
from standin.ranks import Rank, run_on_ranks

from fastdeploy_rocm.distributed import rccl
from fastdeploy_rocm.model_executor import ops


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


def is_listening(port):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def random_spans(rng, size, rows):
    """[sender, receiver] spans of x, which overlap, and [receiver, sender] of out, with gaps."""
    counts = rng.integers(0, rows + 1, (size, size)) * (rng.random((size, size)) < 0.7)
    if rng.random() < 0.3:
        idle = rng.integers(size)
        counts[idle] = counts[:, idle] = 0
    firsts = rng.integers(0, rows - counts + 1)
    ends = np.cumsum(counts.T + rng.integers(0, 2, (size, size)) * (counts.T > 0), axis=1)
    pairs = np.stack([firsts, counts], -1), np.stack([ends - counts.T, counts.T], -1)
    return [[list(map(tuple, spans)) for spans in table.tolist()] for table in pairs]


def check_swaps(link, rank, size, device):
    rng = np.random.default_rng(size)
    for dtype in ("uint8", "bfloat16", "float16", "int64", "float32", "float8_e4m3fn", "bool") * 3:
        sends, receives = random_spans(rng, size, 5)
        data = rng.integers(1, 256, (size, 5, 16), np.uint8)
        expected = np.zeros((sum(receives[rank][-1]), 16), np.uint8)
        for peer, (first, rows) in enumerate(receives[rank]):
            expected[first : first + rows] = data[peer, sends[peer][rank][0] :][:rows]
        x = paddle.to_tensor(data[rank]).view(dtype)
        if not any(rows for _, rows in sends[rank]):
            x = x[:0]
        raw = device.zeros(expected.shape, np.uint8)
        out = raw.view(dtype) if len(expected) else x[:0]
        before = [count(name) for name in ("standin_launch", "waits", "hipMemcpyAsync")]
        link.swap(x, sends[rank], out, receives[rank])
        after = [count(name) for name in ("standin_launch", "waits", "hipMemcpyAsync")]
        busy = any(rows for _, rows in sends[rank] + receives[rank])
        assert np.subtract(after, before).tolist() == [busy, 0, 0]
        device.synchronize()
        assert_array_equal(raw.numpy(), expected)


def check_empty_tensors(link, rank, size, device):
    """Rank 0 sends to rank 1 and receives nothing. The other ranks do not call at all."""
    none, rows = paddle.empty([0, 2], "int32"), paddle.to_tensor(values(rank))
    idle = [(0, 0)] * size
    if rank == 0:
        link.swap(rows, [(0, 0), (0, 4), *idle[2:]], none, idle)
    if rank == 1:
        link.swap(none, idle, rows, [(0, 4), *idle[1:]])
    device.synchronize()
    assert_array_equal(rows.numpy(), values(0 if rank < 2 else rank))


def check_replayed_gather(link, rank, size, device):
    memory, _ = ops.share_memory(device, 1024)
    x, out = (memory.view("int32")[a:b].reshape([-1, 2]) for a, b in [(64, 72), (128, 256)])

    def gather():
        link.swap(x, [(0, 4)] * size, out, [(4 * peer, 4) for peer in range(size)])
        return out[: 4 * size]

    graph = device.graph_set().record(gather)
    for step in (1, 2):
        ops.upload(x, values(rank) * step)
        everyone = np.concatenate([values(peer) for peer in range(size)])
        assert_array_equal(ops.to_array(graph.replay()), everyone * step)


def check_refusals(link, size, device):
    x, fine = device.zeros([4], np.uint8), [(0, 0)] * size
    for spans in ([(3, 2)] * size, [(-1, 1)] * size, [(2, -1)] * size):
        with pytest.raises(ValueError, match="not in a tensor of 4"):
            link.swap(x, fine, x, spans)
    with pytest.raises(ValueError, match="a span for each"):
        link.swap(x, fine[1:], x, fine)
    with pytest.raises(ValueError, match="got a tensor on"):
        link.swap(x.cpu(), [(0, 1)] * size, x, fine)


def linked_ranks():
    me, device, ports = Rank(), ops.find_gpu(), []

    def broadcast(port):
        ports.append(int(me.gather(str(port).encode())[0]))
        return ports[0]

    store = rccl.open_store(me.rank, me.size, "127.0.0.1", broadcast)
    groups = {"all": [0, 1, 2], "pair": [0, 1], "single": [2], "reversed": [2, 1]}
    if me.size == 2:
        groups = {"all": [0, 1]}
    ends = {name: (g.index(me.rank), len(g)) for name, g in groups.items() if me.rank in g}
    links = {name: rccl.RcclLink(store, name, *end, device) for name, end in ends.items()}
    with pytest.raises(ValueError, match="already a link named 'all'"):
        rccl.RcclLink(store, "all", *ends["all"], device)
    assert is_listening(ports[0])
    store.close()
    assert me.rank != 0 or not is_listening(ports[0])
    with pytest.raises(ValueError, match="closed"):
        rccl.RcclLink(store, "late", 0, 1, device)

    for name, link in links.items():
        check_swaps(link, *ends[name], device)
        check_replayed_gather(link, *ends[name], device)
    check_empty_tensors(links["all"], me.rank, me.size, device)
    check_refusals(links["all"], me.size, device)
    assert [i for i in range(me.size) if count(f"device {i}")] == [me.rank]


@pytest.mark.parametrize("size", [2, 3])
def test_links_swap_rows_after_their_store_has_closed(size, tmp_path):
    assert run_on_ranks(linked_ranks, size, tmp_path) == ""


def test_the_store_passes_over_taken_ports(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken, choose, ports = server.getsockname()[1], rccl.secrets.choice, []
        tries = iter([taken, taken])
        monkeypatch.setattr(rccl.secrets, "choice", lambda free: next(tries, None) or choose(free))
        store = rccl.open_store(0, 1, "127.0.0.1", lambda port: ports.append(port) or port)
        assert ports != [taken]
        assert is_listening(ports[0])
        store.close()
        # The other ranks hear of a failure, so that they do not wait for ever.
        monkeypatch.setattr(rccl.secrets, "choice", lambda _: taken)
        with pytest.raises(OSError, match="could bind none"):
            rccl.open_store(0, 2, "127.0.0.1", lambda port: ports.append(port) or port)
        with pytest.raises(OSError, match="could bind none"):
            rccl.open_store(1, 2, "127.0.0.1", lambda _: ports[1])
