"""What each rank checks of the Buffer and of dp_utils. Every rank can make every rank's inputs."""

import os
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import array, normal, to_bf16

from fastdeploy_rocm import distributed
from fastdeploy_rocm.config import MoEPhase
from fastdeploy_rocm.distributed import dp_utils
from fastdeploy_rocm.distributed.deep_ep import Buffer
from fastdeploy_rocm.distributed.deep_ep.exact import on_device
from fastdeploy_rocm.model_executor import ops

HIDDEN, SLOTS, TOP_K, CAP = 36, 3, 3, 7


class Round:
    """Expert e multiplies by e + 1. Weights are multiples of 1/8, so fp32 products are exact."""

    def __init__(self, group, counts, seed=0, only=None):
        self.group, self.rank, self.experts = group, group.rank, SLOTS * group.world_size
        rng = np.random.default_rng(seed)
        self.x = [normal(rng, count, HIDDEN) for count in counts]
        every = np.arange(-1, self.experts)
        self.ids = [rng.permuted(np.tile(every, (n, 1)), axis=1)[:, :TOP_K] for n in counts]
        if only is not None:
            self.ids = [np.tile([-1, only, -1], (count, 1)) for count in counts]
        self.weights = [rng.integers(1, 9, (n, TOP_K)).astype(np.float32) / 8 for n in counts]
        self.first = self.rank * SLOTS

    def put(self, values, dtype=None):
        if dtype:
            return on_device(self.group, values, dtype)
        halves = values.astype(ml_dtypes.bfloat16).view(np.int16)
        return on_device(self.group, halves, np.int16).view("bfloat16")

    def inputs(self):
        x, ids, weights = (each[self.rank] for each in (self.x, self.ids, self.weights))
        return self.put(x), self.put(ids, np.int64), self.put(weights, np.float32)

    def expected(self):
        x, ids, weights = (each[self.rank] for each in (self.x, self.ids, self.weights))
        terms = to_bf16(x[:, None] * (ids + 1)[..., None]) * weights[..., None]
        return to_bf16(np.cumsum(terms, 1, np.float32)[:, -1])

    def arriving(self):
        """The tokens for this rank: their rows, local ids and weights."""
        x, ids, weights = map(np.concatenate, (self.x, self.ids, self.weights))
        here = (ids >= self.first) & (ids < self.first + SLOTS)
        wanted = here.any(1)
        return x[wanted], np.where(here, ids - self.first, -1)[wanted], (weights * here)[wanted]

    def per_pick(self, x, local_ids):
        rows = np.nan_to_num(x)[:, None] * (local_ids + self.first + 1)[..., None]
        return np.where(local_ids[..., None] < 0, np.nan, rows).reshape(-1, HIDDEN)


def widened(pair):
    values, scales = pair
    flat = (each.view([-1, each.shape[-1]]) for each in (values, scales))
    return (
        array(ops.dequantize_fp8(*flat)).reshape(values.shape)
        if values.shape[0]
        else np.zeros(values.shape)
    )


def check_normal(buffer, r):
    x, ids, weights = r.inputs()
    size, own = buffer.group_size, r.ids[r.rank]
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, r.experts)
    goes = (own[..., None] // SLOTS == np.arange(size)).any(1)
    assert_array_equal(array(in_rank), goes)
    assert_array_equal(array(per_rank), goes.sum(0))
    assert_array_equal(array(per_expert), (own[..., None] == np.arange(r.experts)).sum((0, 1)))
    if (hosts := buffer.group.hosts) == 1:
        assert per_host is None
    else:
        assert_array_equal(array(per_host), goes.reshape(-1, hosts, size // hosts).any(2).sum(0))

    *received, counts, handle, _ = buffer.dispatch(
        x, None, per_rank, per_host, in_rank, per_expert, ids, weights, expert_alignment=4
    )
    rows, local, kept = r.arriving()
    for found, expected in zip(received, (rows, local, kept), strict=True):
        assert_array_equal(array(found), expected)
    assert counts == [-(-(local == slot).sum() // 4) * 4 for slot in range(SLOTS)]
    again = buffer.dispatch(ops.quantize_fp8(x), handle)
    assert again[1:5] == (None,) * 4
    np.testing.assert_allclose(widened(again[0]), rows, rtol=0.07, atol=0.01)

    combined, summed, _ = buffer.combine(received[0], handle, received[2])
    assert_array_equal(array(combined), to_bf16(r.x[r.rank] * goes.sum(1, keepdims=True)))
    assert_array_equal(array(summed), r.weights[r.rank] * (own >= 0))
    computed = r.per_pick(rows, local)
    for form in (computed, computed[local.ravel() >= 0]):
        assert_array_equal(
            array(buffer.combine(r.put(form), handle, per_pick=True)[0]), r.expected()
        )


def send(buffer, r, two_stage=False, cap=CAP, **options):
    x, ids, weights = r.inputs()
    options = {"use_fp8": False, "return_recv_hook": True} | options
    if not two_stage:
        return buffer.low_latency_dispatch(x, ids, None, cap, r.experts, **options)
    rows, counts, sent, *rest = buffer.low_latency_dispatch_two_stage(
        x, ids, weights, cap, r.experts, **options
    )
    per_host, hosts = r.experts // buffer.group.hosts, np.arange(buffer.group.hosts)
    assert_array_equal(array(sent), (r.ids[r.rank][..., None] // per_host == hosts).any(1))
    return rows, counts, *rest


def check_by_expert(r, rows, counts):
    x, local, _ = r.arriving()
    for slot, count in enumerate(array(counts)):
        yield rows[slot, :count], x[(local == slot).any(1)]


def finish(buffer, r, sent, by_expert=True):
    rows, counts, handle, _, hook = sent
    hook()
    if by_expert:
        for found, expected in check_by_expert(r, array(rows), counts):
            assert_array_equal(found, expected)
        computed = array(rows) * (r.first + 1 + np.arange(SLOTS))[:, None, None]
    else:
        computed = r.per_pick(array(rows), array(counts))
    combined, _, hook = buffer.low_latency_combine(
        r.put(computed), *r.inputs()[1:], handle, return_recv_hook=True
    )
    hook()
    assert_array_equal(array(combined), r.expected())


def check_p1_uneven_and_idle_ranks(buffer):
    size = buffer.group_size
    for seed, counts in enumerate([[5, 0], [0, 5], [0, 0], [1, 0, 7, 0], [7, 6, 3]]):
        r = Round(buffer.group, (counts * size)[:size], seed)
        check_normal(buffer, r)
        for two_stage in (False, True):
            for by_expert in (False, True):
                finish(buffer, r, send(buffer, r, two_stage, by_expert=by_expert), by_expert)
            rows, counts, *_, hook = send(
                buffer, r, two_stage, use_fp8=True, return_recv_hook=False
            )
            assert hook is None
            assert rows[1].shape == [SLOTS, size * CAP, 1]
            for found, expected in check_by_expert(r, widened(rows), counts):
                np.testing.assert_allclose(found, expected, rtol=0.07, atol=0.01)


def check_p2_a_full_cap_for_one_expert(buffer):
    for count in (3, 4):
        r = Round(buffer.group, [count] * buffer.group_size, only=1)
        finish(buffer, r, send(buffer, r, cap=4))
        check_normal(buffer, r)
    with pytest.raises(ValueError, match="4 tokens exceed num_max_dispatch_tokens_per_rank of 3"):
        send(buffer, r, cap=3)


def check_p3_no_rank_overtakes(buffer, rounds):
    rng, delays = np.random.default_rng(3), np.random.default_rng(buffer.rank)
    for seed in range(rounds):
        r, other = (
            Round(buffer.group, rng.integers(CAP + 1, size=buffer.group_size), seed + n)
            for n in (0, 999)
        )
        sent = send(buffer, r, two_stage=seed % 3 == 0)
        second = send(buffer, other) if seed % 4 == 0 else None
        if buffer.rank == 1:
            time.sleep(delays.random() / 300)
        if seed % 5 == 0:  # with no combine, which would hold a fast rank back
            sent[-1]()
            for found, expected in check_by_expert(r, array(sent[0]), sent[1]):
                assert_array_equal(found, expected)
        else:
            finish(buffer, r, sent)
        if second:
            finish(buffer, other, second)


def check_replay(buffer):
    """Each expert returns its input. The host waits for nothing, or a GPU's capture would fail."""
    group, device = buffer.group, buffer.group.device
    rounds = [Round(group, [CAP] * group.world_size, seed) for seed in range(3)]
    x, ids, weights = rounds[0].inputs()
    repeated = on_device(group, np.arange(group.world_size * CAP).repeat(TOP_K), np.int32)

    def layer():
        options = {"use_fp8": False, "by_expert": False}
        rows, *_, handle, _, _ = buffer.low_latency_dispatch_two_stage(
            x, ids, weights, CAP, SLOTS * group.world_size, **options
        )
        return buffer.low_latency_combine(ops.take_rows(rows, repeated), ids, weights, handle)[0]

    layer()
    graph = device.graph_set().record(
        lambda: dp_utils.all_gather_rows(layer(), [CAP] * group.world_size, group)
    )
    for r in rounds[1:]:
        for target, values in zip((x, ids, weights), r.inputs(), strict=True):
            target.copy_(values, True)
        shares = (np.concatenate(r.weights) * (np.concatenate(r.ids) >= 0)).sum(1, keepdims=True)
        assert_array_equal(array(graph.replay()), to_bf16(np.concatenate(r.x) * shares))


def check_dp_utils(groups):
    group, size = groups.world, groups.world.world_size
    counts = ([3, 0, 5, 1] * size)[:size]
    phase = MoEPhase("prefill" if group.rank < 2 else "decode")
    step = dp_utils.exchange_counts(group, counts[group.rank], group.rank, phase)
    assert (step.tokens, step.requests) == (tuple(counts), tuple(range(size)))
    assert (step.phase, step.phases[1]) == ("prefill", "decode")

    r = Round(group, counts)
    assert_array_equal(
        array(dp_utils.all_gather_rows(r.inputs()[0], counts, group)), np.concatenate(r.x)
    )
    padded = np.concatenate([np.pad(x, ((0, max(counts) - len(x)), (0, 0))) for x in r.x])
    assert_array_equal(
        array(dp_utils.all_gather_rows(r.inputs()[0], counts, group, padded=True)), padded
    )

    r = Round(group, [sum(counts)] * size)
    total, first = to_bf16(np.cumsum(r.x, 0, np.float32)[-1]), sum(counts[: group.rank])
    own = dp_utils.reduce_scatter_rows(r.inputs()[0], counts, group)
    assert_array_equal(array(own), total[first : first + counts[group.rank]])
    for dp_utils.ONE_SHOT_VALUES in (0, 1 << 30):
        assert_array_equal(array(dp_utils.all_reduce(r.inputs()[0], group)), total)
    with pytest.raises(ValueError, match="does not agree with the counts"):
        dp_utils.all_gather_rows(r.inputs()[0], [99] * size, group)


def everything():
    np.seterr(all="ignore")  # rows that are undefined may hold anything
    groups = distributed.init(step_timeout=10)
    group, expected = groups.ep, os.environ["EXPECTED"]
    assert f"{group.device.is_gpu} {group.hosts} {group.job.shares_memory}" == expected
    buffer = Buffer(group)
    check_p1_uneven_and_idle_ranks(buffer)
    check_p2_a_full_cap_for_one_expert(buffer)
    check_p3_no_rank_overtakes(buffer, 20 if group.device.is_gpu else 200)
    buffer.destroy()
    if group.has_fixed_exchange:
        check_replay(buffer)
    check_dp_utils(groups)
    group.barrier()
