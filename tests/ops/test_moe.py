import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, bf16, normal, tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops import probes

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)


def random_experts(count, hidden, width):
    gate, up = normal(rng, count, width, hidden) / 8, normal(rng, count, width, hidden)
    down = normal(rng, count, hidden, width)
    packed = ops.PackedExperts(count, hidden, width)
    for expert in range(count):
        packed.write_gate(bf16(gate[expert]), expert=expert)
        packed.write_up(bf16(up[expert]), expert=expert)
        packed.write_down(bf16(down[expert]), expert=expert)
    return packed, gate, up, down


@given(st.integers(1, 9) | st.just(250), st.integers(1, 5), st.integers(1, 100), st.integers(1, 70))
def test_expert_ffn(tokens, count, hidden, width):
    packed, gate, up, down = random_experts(count, hidden, width)
    x, ids = normal(rng, tokens, hidden), rng.integers(count, size=(tokens, 3))
    rows = array(ops.expert_ffn(bf16(x), tensor(ids, np.int64), packed)).reshape(tokens, 3, hidden)
    for (token, pick), expert in np.ndenumerate(ids):
        inner = ref.gated_inner(x[token], gate[expert], up[expert])
        # The inner values and the result are each rounded once.
        bound = 2.1 * ref.BF16_STEP * ref.linear(np.abs(inner), np.abs(down[expert])) + 1e-4
        assert (np.abs(rows[token, pick] - ref.linear(inner, down[expert])) <= bound).all()
    alone = ops.expert_ffn(bf16(x[-1:]), tensor(ids[-1:, :1], np.int64), packed)
    assert_array_equal(array(alone)[0], rows[-1, 0])


def test_silu_of_huge_gates_is_finite():
    packed = ops.PackedExperts(1, 1, 1)
    for write in (packed.write_gate, packed.write_up, packed.write_down):
        write(bf16([[1.0]]))
    result = array(ops.expert_ffn(bf16([[-4096.0], [4096.0]]), None, packed))
    assert_allclose(result, [[0], [4096.0**2]], atol=1e-20)


def test_combine_sums_in_pick_order():
    # Powers of two make each product exact, so the order alone decides the bits.
    rows = normal(rng, 5, 8, 37) * 2.0 ** rng.integers(-12, 12, (5, 8, 37))
    rows[:, 5] = -rows[:, 0]
    weights = np.repeat(2.0 ** rng.integers(-3, 3, (5, 1)), 8, 1)
    expected = np.zeros((5, 37), np.float32)
    for pick in range(8):
        expected += np.float32(rows[:, pick] * weights[:, pick, None])
    ids = tensor(np.zeros((5, 8)), np.int64)
    result = ops.moe_combine(bf16(rows.reshape(40, 37)), ids, tensor(weights))
    assert_array_equal(array(result), ref.to_bf16(expected))


def test_r5_minus_one_is_no_expert():
    packed, *_ = random_experts(3, 24, 20)
    x, ids = bf16(normal(rng, 2, 24)), tensor([[2, -1], [-1, -1]], np.int64)
    before = probes.experts_read(ops.current_device())
    rows = ops.expert_ffn(x, ids, packed)
    assert probes.experts_read(ops.current_device()) - before == 1
    assert array(rows)[0].any()
    assert not array(rows)[1:].any()
    combined = array(ops.moe_combine(rows, ids, tensor([[1, np.nan], [np.inf, 1]])))
    assert_array_equal(combined, array(rows)[:2])
    assert not array(ops.expert_ffn(x, tensor(np.full((2, 2), -1), np.int64), packed)).any()


@pytest.mark.cpu_only
def test_an_expert_that_does_not_exist_is_refused():
    packed, x = ops.PackedExperts(3, 24, 20), bf16(normal(rng, 2, 24))
    for outside in (-2, 3):
        with pytest.raises(ValueError, match="expert id"):
            ops.expert_ffn(x, tensor([[0], [outside]], np.int64), packed)
