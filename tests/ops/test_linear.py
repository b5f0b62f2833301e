import ctypes
from itertools import product

import numpy as np
import paddle
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, bf16, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.linear import _storage_and_stride

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)


def assert_product(result, x, weight, bias=None):
    expected = ref.linear(x, weight, bias)
    assert_allclose(array(result), expected, rtol=ref.BF16_STEP, atol=2e-6 * x.shape[1])


@given(
    st.integers(1, 20) | st.integers(185, 420),
    st.integers(1, 200),
    st.integers(1, 40) | st.integers(1000, 2200),
)
def test_matches_numpy_and_a_row_has_the_same_bits_anywhere(m, n, k):
    x, weight = normal(rng, m, k), normal(rng, n, k)
    packed = ops.pack_weight(bf16(weight))
    ops.set_num_threads(3)
    result = ops.skinny_gemm(bf16(x), bf16(weight))
    assert_product(result, x, weight)
    assert_array_equal(array(ops.skinny_gemm(bf16(x), packed)), array(result))

    sums = array(ops.linear(bf16(x), packed, fp32_out=True))
    ops.set_num_threads(1)
    for rows in range(1, min(m, 7) + 1):
        assert_array_equal(array(ops.linear(bf16(x[-rows:]), packed, fp32_out=True)), sums[-rows:])


def test_fp32_output_is_scaled_then_biased():
    x, weight, bias = normal(rng, 3, 50), normal(rng, 70, 50), rng.standard_normal(70)
    result = ops.linear(bf16(x), ops.pack_weight(bf16(weight)), tensor(bias), 0.25, fp32_out=True)
    assert_allclose(array(result), ref.linear(x, weight) / 4 + bias, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("k", [7, 200])
def test_r6_views_with_nan_around_them(rows, k):
    def surrounded(values):
        storage = np.full((len(values) + 4, k + 13), np.nan, np.float32)
        storage[2:-2, 5 : 5 + k] = values
        return bf16(storage)[2:-2, 5 : 5 + k]

    x, weight = normal(rng, rows, k), normal(rng, 37, k)
    view = surrounded(weight)
    assert_product(ops.skinny_gemm(surrounded(x), view), x, weight)
    assert_product(ops.skinny_gemm(surrounded(x), ops.pack_weight(view)), x, weight)
    assert_product(ops.skinny_gemm(bf16(x.T).T, bf16(weight.T).T), x, weight)

    storage, stride = _storage_and_stride(view)
    assert (storage.data_ptr(), stride) == (view.data_ptr(), k + 13)
    assert storage.is_contiguous()  # or Paddle would copy it on the way in


@pytest.mark.cpu_only
def test_r7_awkward_shapes_with_guard_bytes():
    for m, n, k, biased in product(range(1, 6), (1, 7, 8, 257), (7, 8, 200, 1032), (False, True)):
        x, weight, bias = normal(rng, m, k), normal(rng, n, k), normal(rng, n) if biased else None
        inputs = bf16(x), bf16(weight), bf16(bias) if biased else None
        # Outputs come in powers of two, last freed first: mark a buffer, and let the op reuse it.
        size = max(64, 1 << (2 * m * n - 1).bit_length())
        marked = ops.take_rows(tensor(np.full((1, size), 0x5A), np.uint8), ints([0]))
        address = marked.data_ptr()
        del marked
        result = ops.skinny_gemm(*inputs)
        assert result.data_ptr() == address
        assert set(ctypes.string_at(address, size)[2 * m * n :]) <= {0x5A}
        assert_product(result, x, weight, bias)


@pytest.mark.parametrize("k", [4096, 5120, 7168, 8192])
def test_r8_long_sums(k):
    x, weight, bias = normal(rng, 1, k), normal(rng, 8, k), normal(rng, 8)
    assert_product(ops.skinny_gemm(bf16(x), bf16(weight), bf16(bias)), x, weight, bias)


def test_an_infinite_row_leaves_the_others_alone():
    x, weight = normal(rng, 4, 33), bf16(normal(rng, 20, 33))
    clean = array(ops.skinny_gemm(bf16(x), weight))
    x[1] = np.inf
    assert_array_equal(array(ops.skinny_gemm(bf16(x), weight))[[0, 2, 3]], clean[[0, 2, 3]])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_shapes(m, n, k):
    x, weight = bf16(np.zeros((m, k))), bf16(np.zeros((n, k)))
    for form in (weight, ops.pack_weight(weight)):
        assert_array_equal(array(ops.skinny_gemm(x, form, tensor(np.ones(n)))), np.ones((m, n)))


@pytest.mark.cpu_only
def test_a_layers_parameter_is_a_weight():
    x, weight = normal(rng, 2, 8), normal(rng, 5, 8)
    parameter = paddle.create_parameter(
        [5, 8], "float32", default_initializer=paddle.nn.initializer.Assign(weight)
    )
    assert_product(ops.skinny_gemm(bf16(x), parameter.astype("bfloat16")), x, weight)


def test_bad_arguments_are_named():
    x, weight = bf16(np.ones((2, 4))), bf16(np.ones((3, 4)))
    for arguments, message in [
        ((tensor(np.ones((2, 4))), weight), "x must be a bfloat16 matrix"),
        ((x, np.ones((3, 4))), "weight must be a paddle.Tensor"),
        ((x, bf16(np.ones((3, 5)))), "differ in K"),
        ((x, weight, bf16(np.ones(4))), r"bias must be .* \[3\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.skinny_gemm(*arguments)


def test_embedding():
    table = normal(rng, 70, 33)
    packed = ops.pack_weight(bf16(table))
    assert_array_equal(
        array(ops.embedding(ints([69, 0, 17]), packed, 12.0)), table[[69, 0, 17]] * 12
    )


@pytest.mark.cpu_only
def test_a_token_outside_the_table_is_refused():
    packed = ops.PackedWeight(70, 33)
    for outside in (-1, 70):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            ops.embedding(ints([0, 1, 2, outside]), packed)
