import numpy as np
import pytest
import reference as ref
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, bf16, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)
EPSILON, FACTOR = 0.3, 1.25


def frequencies(dim):
    return (1e4 ** -(np.arange(0, dim, 2) / dim)).astype(np.float32)


def attend(queries, compressed, weight, block_size, chunk, shuffle=True):
    """One sequence, `chunk` tokens at a time, in scattered blocks of a cache full of NaN."""
    (length, heads, size), latent = queries.shape, len(weight)
    blocks, rope, norm = -(-length // block_size) + 2, size - latent, (tensor(weight), EPSILON)
    slots = blocks * block_size
    cache, poison = (
        ops.new_latent_cache(slots, latent, rope),
        tensor(np.full((slots, size), np.nan)),
    )
    ones = tensor(np.ones((slots, rope)))
    ops.latent_cache(poison, poison, *norm, ones, ints(range(slots)), cache, 1)

    table = rng.permutation(blocks) if shuffle else np.arange(blocks)
    outputs = []
    for start in range(0, length, chunk):
        at = np.arange(start, min(length, start + chunk))
        rotary = ops.rotary_table(ints(at), tensor(frequencies(rope)), FACTOR)
        targets = ints(table[at // block_size] * block_size + at % block_size)
        rows = tensor(queries[at].reshape(len(at), -1)), tensor(compressed[at])
        halves = ops.latent_cache(*rows, *norm, rotary, targets, cache, heads)
        layout = ints(at), ints([0, len(at)]), ints([0, blocks]), ints(table)
        outputs.append(array(ops.latent_attention(*halves, cache, *layout, block_size, size**-0.5)))
    return np.concatenate(outputs)


@settings(max_examples=settings.default.max_examples // 3)
@given(
    st.tuples(st.integers(1, 40), st.sampled_from([1, 3, 16, 50])),
    st.sampled_from([(8, 8), (72, 16), (136, 40), (512, 64)]),
    st.sampled_from([1, 3, 16, 24, 64]),
    st.integers(1, 20),
    st.booleans(),
)
@example((3, 128), (512, 64), 64, 1, False)
@example((531, 1), (72, 16), 3, 47, True)
def test_matches_numpy_with_the_same_bits_however_it_is_cut(shape, sizes, block, chunk, shuffle):
    (length, heads), (latent, rope) = shape, sizes
    queries, compressed = normal(rng, length, heads, latent + rope), normal(rng, length, sum(sizes))
    weight = 1 + normal(rng, latent) / 4
    ops.set_num_threads(1)
    whole = attend(queries, compressed, weight, 32, length)

    def with_rotation(still, rows):
        turned = FACTOR * ref.rotate(rows[..., latent:], np.arange(length), frequencies(rope))
        return ref.to_bf16(np.concatenate([still, turned], -1))

    rows = compressed[:, None]
    keys = with_rotation(ref.rms_norm(rows[..., :latent], weight, EPSILON), rows)
    expected = ref.causal_attention(
        with_rotation(queries[..., :latent], queries), keys, keys[..., :latent], sum(sizes) ** -0.5
    )
    assert_allclose(whole, expected, rtol=ref.BF16_STEP, atol=0.01)

    ops.set_num_threads(4)  # enough that few queries are split by partition
    assert_array_equal(attend(queries, compressed, weight, block, chunk, shuffle), whole)


@pytest.mark.parametrize(
    ("tokens", "heads", "n", "k"), [(0, 2, 8, 8), (2, 5, 128, 512), (40, 1, 7, 8), (70, 3, 130, 24)]
)
def test_each_head_meets_its_own_matrix(tokens, heads, n, k):
    x, matrices = normal(rng, tokens, heads, k), normal(rng, heads, n, k)
    weight = ops.PackedWeight(n, k, heads)
    for head, matrix in enumerate(matrices):
        weight.write(bf16(matrix), matrix=head)
    found = array(ops.head_linear(bf16(x), weight))
    expected = np.einsum("thk,hnk->thn", x.astype(np.float64), matrices)
    assert_allclose(found, expected, rtol=ref.BF16_STEP, atol=1e-4)
    last = array(ops.head_linear(bf16(x[-1:]), weight, joined=True))
    assert_array_equal(last, found[-1:].reshape(-1, heads * n))


def test_no_tokens():
    cache, none = ops.new_latent_cache(16, 8, 8), tensor(np.ones((0, 16)))
    norm, table = (tensor(np.ones(8)), 0.0), tensor(np.ones((0, 8)))
    halves = ops.latent_cache(none, none, *norm, table, ints([]), cache, 1)
    layout = map(ints, ([], [0], [0], []))
    assert ops.latent_attention(*halves, cache, *layout, 16, 1.0).shape == [0, 1, 8]


def test_a_tables_factor_spares_the_pairs_that_do_not_turn():
    table = array(ops.rotary_table(ints([3]), tensor([0.5, 0]), 2.0))
    assert_allclose(table, [[2 * np.cos(1.5), 1, 2 * np.sin(1.5), 0]], rtol=1e-6)


@pytest.mark.parametrize("sizes", [(12, 8), (520, 8), (8, 72), (8, 0)])
def test_sizes_that_the_kernels_lack_are_refused(sizes):
    with pytest.raises(ValueError, match="multiples of 8, up to 512 and 64"):
        ops.new_latent_cache(16, *sizes)


@pytest.mark.cpu_only
def test_indices_are_checked():
    cache, ones = ops.new_latent_cache(32, 8, 8), tensor(np.ones((1, 16)))
    inputs = ones, ones, tensor(np.ones(8)), 0.0, tensor(np.ones((1, 8)))
    with pytest.raises(ValueError, match="slot"):
        ops.latent_cache(*inputs, ints([32]), cache, 1)
    halves = ops.latent_cache(*inputs, ints([31]), cache, 1)
    with pytest.raises(ValueError, match="block id"):
        ops.latent_attention(*halves, cache, *map(ints, ([0], [0, 1], [0, 1], [2])), 16, 1.0)
