import numpy as np
import pytest
import reference as ref
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)
EPSILON = 0.3


def frequencies(dim):
    return (1e4 ** -(np.arange(0, dim, 2) / dim)).astype(np.float32)


def attend(qkv, kv_heads, block_size, chunk, shuffle=True, norms=None):
    """One sequence, `chunk` tokens at a time, in scattered blocks of a cache full of NaN."""
    length, all_heads, dim = qkv.shape
    heads, blocks = all_heads - 2 * kv_heads, -(-length // block_size) + 2
    slots = blocks * block_size
    cache = ops.new_kv_cache(slots, kv_heads, dim)
    poison = tensor(np.full((slots, all_heads * dim), np.nan))
    ops.rotary_cache(poison, tensor(np.ones((slots, dim))), ints(range(slots)), cache, heads)

    table = rng.permutation(blocks) if shuffle else np.arange(blocks)
    outputs = []
    for start in range(0, length, chunk):
        positions = np.arange(start, min(length, start + chunk))
        rotary = ops.rotary_table(ints(positions), tensor(frequencies(dim)))
        targets = ints(table[positions // block_size] * block_size + positions % block_size)
        rows = tensor(qkv[positions].reshape(len(positions), -1))
        queries = ops.rotary_cache(rows, rotary, targets, cache, heads, norms, EPSILON)
        layout = ints(positions), ints([0, len(positions)]), ints([0, blocks]), ints(table)
        outputs.append(array(ops.paged_attention(queries, cache, *layout, block_size, dim**-0.5)))
    return np.concatenate(outputs).reshape(length, heads, dim)


@settings(max_examples=settings.default.max_examples * 5 // 8)
@given(
    st.integers(1, 70) | st.integers(250, 600),
    st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 7)]),
    st.sampled_from([2, 12, 64, 80, 128, 256]),
    st.sampled_from([1, 3, 16, 24, 64]),
    st.integers(1, 50),
    st.booleans(),
)
def test_matches_numpy_with_the_same_bits_however_it_is_cut(
    length, grouping, dim, block, chunk, shuffle
):
    kv_heads, sharing = grouping
    heads = kv_heads * sharing
    qkv = normal(rng, length, heads + 2 * kv_heads, dim)
    ops.set_num_threads(1)
    whole = attend(qkv, kv_heads, 32, length)

    turned = ref.to_bf16(ref.rotate(qkv[:, :-kv_heads], np.arange(length), frequencies(dim)))
    expected = ref.causal_attention(
        turned[:, :heads], turned[:, heads:], qkv[:, -kv_heads:], dim**-0.5
    )
    assert_allclose(whole, expected, rtol=ref.BF16_STEP, atol=0.01)

    ops.set_num_threads(4)  # enough that few queries are split by partition
    assert_array_equal(attend(qkv, kv_heads, block, chunk, shuffle), whole)


@pytest.mark.parametrize("dim", [2, 12, 80, 128, 256])
def test_heads_of_queries_and_keys_are_normalised_before_they_turn(dim):
    qkv = normal(rng, 19, 10, dim) * rng.uniform(0.2, 3, (19, 10, 1)).astype(np.float32)
    norms = rng.uniform(0.5, 1.5, (2, dim)).astype(np.float32)
    normed, qk = qkv.copy(), qkv[:, :8]
    normed[:, :8] *= norms[[0] * 6 + [1] * 2] / np.sqrt((qk**2).mean(-1, keepdims=True) + EPSILON)
    whole = attend(qkv, 2, 16, 19, norms=tensor(norms.ravel()))
    assert_allclose(whole, attend(normed, 2, 16, 19), rtol=ref.BF16_STEP, atol=0.01)
    assert_array_equal(attend(qkv, 2, 16, 3, norms=tensor(norms.ravel())), whole)


def test_rotary_at_late_positions():
    positions, qkv = np.array([0, 1, 4000, 131071]), normal(rng, 4, 4, 24)
    rotary = ops.rotary_table(ints(positions), tensor(frequencies(24)))
    cache = ops.new_kv_cache(4, 1, 24)
    queries = ops.rotary_cache(tensor(qkv.reshape(4, -1)), rotary, ints(range(4)), cache, 2)
    expected = ref.rotate(qkv[:, :2], positions, frequencies(24))
    assert_allclose(array(queries), expected, rtol=ref.BF16_STEP, atol=1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("position", "query_starts", "table_starts", "block", "message"),
    [
        (16, [0, 1], [0, 1], 0, "position has no block"),
        (-1, [0, 1], [0, 1], 0, "position has no block"),
        (0, [0, 2], [0, 1], 0, "starts do not fit"),
        (0, [0, 1], [0, 2], 0, "starts do not fit"),
        (0, [0, 1], [0, 1], 2, "block id"),
    ],
)
def test_indices_are_checked(position, query_starts, table_starts, block, message):
    layout = map(ints, ([position], query_starts, table_starts, [block]))
    with pytest.raises(ValueError, match=message):
        ops.paged_attention(
            ref.bf16(np.ones((1, 1, 8))), ops.new_kv_cache(32, 1, 8), *layout, 16, 1.0
        )


@pytest.mark.cpu_only
def test_a_slot_outside_the_cache_is_refused():
    qkv, rotary = tensor(np.ones((1, 24))), tensor(np.ones((1, 8)))
    with pytest.raises(ValueError, match="slot"):
        ops.rotary_cache(qkv, rotary, ints([32]), ops.new_kv_cache(32, 1, 8), 1)
