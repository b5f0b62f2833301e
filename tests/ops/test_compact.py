"""bf16 weights in 12 bits, which must give exactly what plain ones give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from reference import array, bf16, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.coding import BF16, COMPACT

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.cpu_only]


def packed(weights, coding):
    weight = ops.PackedWeight(*weights.shape, coding=coding)
    weight.write(bf16(weights))
    return weight


def with_escapes(rng, share, *shape):
    """That share of the weights is zero, or too small for its neighbours' exponents."""
    weights = normal(rng, *shape)
    factors = np.where(rng.random(shape) < 0.5, 0, 2.0 ** -rng.integers(12, 60, shape))
    return np.float32(np.where(rng.random(shape) < share, weights * factors, weights))


def test_every_finite_value_comes_back():
    bits = np.arange(1 << 16, dtype=np.uint32)
    values = np.where(bits & 0x7F80 == 0x7F80, 0, bits << 16).astype(np.uint32).view(np.float32)
    # In order, neighbours share their exponents. Shuffled, every record is raw.
    for order in (values, np.random.default_rng(0).permutation(values)):
        weights = order.reshape(-1, 64)
        held = array(ops.embedding(ints(range(len(weights))), packed(weights, COMPACT)))
        assert_array_equal(held.view(np.uint32), weights.view(np.uint32))


@given(
    st.integers(1, 20),
    st.integers(1, 140),
    st.sampled_from([8, 264, 512, 1096]),
    st.sampled_from([0, 0.0005, 0.002, 0.1, 1]),
)
def test_products_have_the_bits_of_plain_weights(m, n, k, share):
    rng = np.random.default_rng([m, n, k])
    x, weights = bf16(normal(rng, m, k)), with_escapes(rng, share, n, k)
    plain, compact = (
        array(ops.linear(x, packed(weights, coding), fp32_out=True)) for coding in (BF16, COMPACT)
    )
    assert_array_equal(compact, plain)
    assert_array_equal(array(ops.embedding(ints(range(n)), packed(weights, COMPACT))), weights)


def test_a_weight_that_is_not_finite_spoils_only_its_own_output():
    weights = normal(np.random.default_rng(0), 32, 256)
    weights[3, 7], weights[20, 100] = np.nan, np.inf
    out = array(ops.linear(bf16(np.ones((1, 256))), packed(weights, COMPACT), fp32_out=True))
    assert np.flatnonzero(~np.isfinite(out)).tolist() == [3, 20]


def test_experts_have_the_bits_of_plain_ones():
    rng, hidden, width = np.random.default_rng(0), 520, 40
    both = [ops.PackedExperts(4, hidden, width, None, each, each) for each in (BF16, COMPACT)]
    for expert, share in enumerate([0, 0.001, 0.3]):  # the last is never written
        gate, up, down = (
            bf16(with_escapes(rng, share, *shape) / 16)
            for shape in ((width, hidden), (width, hidden), (hidden, width))
        )
        for experts in both:
            experts.write_gate(gate, expert=expert)
            experts.write_up(up, expert=expert)
            experts.write_down(down, expert=expert)
    for tokens in (1, 9, 450):
        x, ids = (
            bf16(normal(rng, tokens, hidden)),
            tensor(rng.integers(-1, 4, (tokens, 2)), np.int64),
        )
        plain, compact = (array(ops.expert_ffn(x, ids, experts)) for experts in both)
        assert_array_equal(compact, plain)


def test_columns_that_are_not_whole_quads_are_refused():
    with pytest.raises(ValueError, match="multiple of 8 columns"):
        ops.PackedWeight(16, 260, coding=COMPACT)
