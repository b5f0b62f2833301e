"""Weights as int8, int4 and FP8 codes."""

import ml_dtypes
import numpy as np
import pytest
import reference as ref
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, bf16, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.coding import BF16, INT4, INT8, Coding, Format

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)
FP8 = Coding(Format.FP8, 128)
CODINGS = [INT8, INT4, FP8, Coding(Format.FP8, 64, 32)]
each_coding = pytest.mark.parametrize("coding", CODINGS, ids=["int8", "int4", "fp8", "fp8 cut"])


def group_of(coding, k):
    return (np.arange(k) + coding.phase) // (coding.group or k)


def write_random(write, n, k, coding, **options):
    """Writes weights whose groups differ in size, and returns them."""
    group = group_of(coding, k)
    scales = 2.0 ** rng.integers(-6, -2, (n, group[-1] + 1))
    if coding.format is not Format.FP8:
        weights = normal(rng, n, k) * scales[:, group]
        write(bf16(weights), **options)
        return weights
    codes, scales = normal(rng, n, k).astype(ml_dtypes.float8_e4m3fn), np.float32(scales * 1.1)
    write(tensor(codes.view(np.uint8), np.uint8), scales=tensor(scales), **options)
    return codes.astype(np.float32) * scales[:, group]


def held(packed):
    return array(ops.embedding(ints(range(packed.n)), packed))


def largest_in_group(values, coding):
    group = group_of(coding, values.shape[1])
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    return np.maximum.reduceat(np.abs(values), starts, 1)[:, group]


@pytest.mark.parametrize(("coding", "step", "mean"), [(INT8, 1 / 127, 0.006), (INT4, 1 / 7, 0.084)])
def test_rounding_is_to_the_nearest_level_of_a_good_scale(coding, step, mean):
    packed, weights = ops.PackedWeight(70, 300, coding=coding), normal(rng, 70, 300)
    weights[3], weights[4, :128] = 0, 0
    packed.write(bf16(weights))
    errors = held(packed) - weights
    assert (np.abs(errors) <= 1.35 * step * largest_in_group(weights, coding)).all()
    assert errors.std() < mean * weights.std()  # without the search for a scale, int4 has 0.086


def test_l4_every_e4m3fn_code_keeps_its_value():
    codes = np.zeros((256, 8), np.uint8)
    codes[np.arange(256), np.arange(256) % 8] = np.arange(256)
    packed = ops.PackedWeight(256, 8, coding=FP8)
    packed.write(tensor(codes, np.uint8), scales=tensor(np.full((256, 1), 0.5)))
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32).sum(1) / 2
    assert np.isfinite(expected).sum() == 254
    assert_array_equal(held(packed).sum(1), expected)
    for rows in (1, 20):
        sums = ops.linear(bf16(np.ones((rows, 8))), packed, fp32_out=True)
        assert_array_equal(array(sums)[-1], expected)


@each_coding
@settings(max_examples=settings().max_examples // 2)
@given(st.integers(1, 14) | st.just(200), st.integers(1, 80), st.integers(1, 300) | st.just(2100))
def test_linear(coding, m, n, k):
    packed, x = ops.PackedWeight(n, k, coding=coding), normal(rng, m, k)
    written = write_random(packed.write, n, k, coding)
    weights = held(packed)
    if coding.format is Format.FP8:
        assert_array_equal(weights, written)
    result = array(ops.linear(bf16(x), packed, fp32_out=True))
    # A GPU rounds the weights, and a CPU the activations. Such errors add up as squares.
    if ops.current_device().is_gpu:
        slips = 2.0**-8 * np.abs(x)
    else:
        slips = largest_in_group(x, coding) / (254 if coding is INT4 else 65534)
    bound = 4 * np.sqrt(ref.linear(slips**2, weights**2))
    assert (np.abs(result - ref.linear(x, weights)) <= bound).all()
    assert_array_equal(array(ops.linear(bf16(x[-1:]), packed, fp32_out=True)), result[-1:])


@pytest.mark.parametrize("coding", [INT8, INT4, Coding(Format.INT8, 256)])
@pytest.mark.cpu_only
def test_the_largest_sums_do_not_overflow(coding):
    # Every sign of the two halves of the CPU's 16-bit sums, at both ends of the codes' range.
    signs = np.array([[a, a, b, b] * 64 for a in (-1, 1) for b in (-1, 1)], np.float32)
    packed = ops.PackedWeight(4, 256, coding=coding)
    weights = signs.copy()
    weights[:, ::32] = -1
    packed.write(bf16(weights))
    result = array(ops.linear(bf16(signs), packed, fp32_out=True))
    assert_allclose(result, signs @ held(packed).T, atol=1e-3)


@each_coding
def test_what_is_not_finite_reaches_its_own_results_alone(coding):
    packed, x = ops.PackedWeight(3, 40, coding=coding), normal(rng, 4, 40)
    write_random(packed.write, 3, 40, coding)
    x[0, 35], x[1, 2], x[2] = np.nan, np.inf, 0
    result = array(ops.linear(bf16(x), packed))
    assert np.isfinite(result).tolist() == [[False] * 3] * 2 + [[True] * 3] * 2
    assert not result[2].any()
    if coding.format is not Format.FP8:
        packed.write(bf16(x[:3]))
        assert np.isfinite(array(ops.linear(bf16(x[3:]), packed))).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("first", "second"), [(INT8, INT8), (INT4, INT4), (FP8, CODINGS[3]), (BF16, FP8), (FP8, BF16)]
)
def test_experts_and_their_moves(first, second):
    count, hidden, width = 3, 150, 70
    packed, matrices = ops.PackedExperts(count, hidden, width, None, first, second), []
    for expert in range(count):
        write_random(packed.write_gate, width, hidden, first, expert=expert)
        write_random(packed.write_up, width, hidden, first, expert=expert)
        write_random(packed.write_down, hidden, width, second, expert=expert)
        for whole in (packed.gate_up, packed.down):
            one = ops.PackedWeight(whole.n, whole.k, coding=whole.coding)
            one.data = whole.data[expert : expert + 1]
            matrices.append(held(one))
    x, ids = normal(rng, 40, hidden), rng.integers(count, size=(40, 2))
    rows = array(ops.expert_ffn(bf16(x), tensor(ids, np.int64), packed))
    for row, ((token, _), expert) in zip(rows, np.ndenumerate(ids), strict=True):
        gate, up = (
            matrices[2 * expert].reshape(-1, 2, 16, hidden).swapaxes(0, 1).reshape(2, -1, hidden)
        )
        inner = ref.gated_inner(x[token], gate[:width], up[:width])
        expected = ref.linear(inner, matrices[2 * expert + 1])
        assert np.linalg.norm(row - expected) < 0.03 * np.linalg.norm(expected)

    moved = ops.PackedExperts(1, hidden, width, None, first, second)
    for target, source in zip(moved.tensors(), packed.tensors(), strict=True):
        ops.upload(target, source[ids[7, 0] : ids[7, 0] + 1].cpu().numpy())
    assert_array_equal(array(ops.expert_ffn(bf16(x[7:8]), None, moved))[0], rows[14])


def test_bad_codings_and_rows_are_refused():
    for coding in (Coding(Format.INT4, 64), Coding(Format.FP8, 96), Coding(Format.FP8, 64, 8)):
        with pytest.raises(ValueError, match="groups do not suit"):
            ops.PackedWeight(4, 4, coding=coding)
    packed, codes = ops.PackedWeight(4, 200, coding=FP8), tensor(np.ones((4, 200)), np.uint8)
    with pytest.raises(ValueError, match="need their scales"):
        packed.write(codes)
    with pytest.raises(ValueError, match=r"scales must be float32 \[4, 2\]"):
        packed.write(codes, scales=tensor(np.ones((4, 1))))
    with pytest.raises(ValueError, match="weight must be bfloat16"):
        ops.skinny_gemm(bf16(np.ones((1, 200))), packed)
