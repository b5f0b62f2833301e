"""The ops under the exchanges between ranks, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from reference import array, bf16, ints, normal, tensor, to_bf16

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops import exchange

SEEDS = st.integers(0, 2**32 - 1)


def codes(values):
    return values.view("uint8").numpy()


@given(SEEDS, st.integers(1, 5), st.integers(1, 9), st.integers(1, 70), st.booleans())
def test_parts_are_added_in_order_and_rounded_once(isa, seed, count, rows, hidden, wide):
    parts = normal(np.random.default_rng(seed), count + 1, rows, hidden)
    put = tensor if wide else bf16
    found = ops.sum_parts(put(parts[:-1].reshape(-1, hidden)), count, put(parts[-1]))
    expected = np.cumsum(parts, 0, np.float32)[-1]
    assert_array_equal(array(found), expected if wide else to_bf16(expected))


@given(SEEDS, st.integers(1, 4), st.integers(1, 5), st.integers(2, 40))
def test_columns_are_joined_and_cut_off(seed, count, rows, width):
    parts = normal(np.random.default_rng(seed), count, rows, width)
    found = ops.join_columns(tensor(parts.reshape(-1, width)), count, count * width - 1)
    assert_array_equal(array(found), np.hstack(parts)[:, :-1])


def test_every_bf16_up_to_448_becomes_the_nearest_e4m3(isa):
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    values = values[np.abs(values) <= 448][None]
    found, scales = ops.quantize_fp8(bf16(values), values.size)
    nearest = values.astype(ml_dtypes.float8_e4m3fn)
    assert array(scales).tolist() == [[1]]
    assert_array_equal(codes(found), nearest.view(np.uint8))
    assert_array_equal(
        array(ops.dequantize_fp8(found, scales, values.size)), nearest.astype(np.float32)
    )


@given(SEEDS, st.integers(1, 4), st.sampled_from([1, 72, 128, 700]), st.booleans())
def test_fp8_has_a_scale_for_each_128_columns(isa, seed, rows, hidden, round_scale):
    x = normal(np.random.default_rng(seed), rows, hidden)
    x[0, :128] = 0
    values, scales = ops.quantize_fp8(bf16(x), round_scale=round_scale)
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, hidden, 128), 1)
    expected = np.maximum(largest, np.float32(1e-4)) / np.float32(448)
    expected = np.exp2(np.ceil(np.log2(expected))) if round_scale else expected
    assert_array_equal(array(scales), expected)
    spread = expected.repeat(128, 1)[:, :hidden]
    nearest = (x * (1 / spread)).astype(ml_dtypes.float8_e4m3fn)
    assert_array_equal(codes(values), nearest.view(np.uint8))
    assert_array_equal(
        array(ops.dequantize_fp8(values, scales)), to_bf16(nearest.astype(np.float32) * spread)
    )
    if round_scale:
        packed = array(ops.quantize_fp8(bf16(x), use_ue8m0=True)[1]).view(np.uint8)
        assert_array_equal(packed[:, : expected.shape[1]], np.log2(expected) + 127)


@given(SEEDS, st.integers(1, 300))
def test_picks_get_rows_by_expert_in_their_order(seed, tokens):
    ids = np.random.default_rng(seed).permuted(np.tile(np.arange(-1, 9), (tokens, 1)), axis=1)[
        :, :3
    ]
    local = exchange.localize(tensor(ids, np.int64), range(2, 6))
    assert_array_equal(array(local), np.where((ids >= 2) & (ids < 6), ids - 2, -1))
    counts = ints([9] * 4)
    places = array(exchange.place_picks(local, counts, tokens))
    assert_array_equal(places < 0, array(local) < 0)
    for expert, count in enumerate(array(counts)):
        assert places[ids == expert + 2].tolist() == list(expert * tokens + np.arange(count))


def test_rows_that_do_not_fit_a_window_are_refused():
    window = ops.current_device().zeros([256], np.uint8)
    planes = tensor([[0]], np.int64), bf16(np.ones((1, 200)))
    with pytest.raises(ValueError, match="do not fit the window"):
        exchange.post_tokens(
            window, tensor([window.data_ptr()], np.int64), 0, 1, [0, 16], planes, range(1)
        )


@pytest.mark.cpu_only
def test_a_wait_for_a_peer_has_a_deadline():
    windows = [ops.current_device().zeros([128], np.uint8) for _ in range(2)]
    table = tensor([each.data_ptr() for each in windows], np.int64)
    exchange.raise_flags(table, 0, 0)
    with pytest.raises(OSError, match=r"rank 0 .* for the rows of rank 1"):
        exchange.await_flags(table, 0, 0, 0.01)
    exchange.raise_flags(table, 1, 0)
    exchange.await_flags(table, 0, 0, 0.01)
