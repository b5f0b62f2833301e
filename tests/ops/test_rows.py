import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, bf16, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)


@given(st.integers(1, 20), st.integers(1, 300), st.booleans())
def test_add_rms_norm(tokens, hidden, adds):
    residual = rng.standard_normal((tokens, hidden), np.float32)
    delta, weight = normal(rng, tokens, hidden), normal(rng, hidden)
    outputs = ops.add_rms_norm(
        tensor(residual), bf16(delta) if adds else None, tensor(weight), 1e-2, 0.25, keep_fp32=True
    )
    total, rounded, exact = map(array, outputs)
    assert_allclose(total, residual + adds * delta / 4, atol=1e-6)
    assert_allclose(exact, ref.rms_norm(total, weight, 1e-2), rtol=1e-5)
    assert_array_equal(rounded, ref.to_bf16(exact))


def test_take_rows():
    x = normal(rng, 5, 2, 3)
    assert_array_equal(array(ops.take_rows(bf16(x), ints([4, 0, 4]))), x[[4, 0, 4]])
    assert ops.take_rows(bf16(x), ints([])).shape == [0, 2, 3]


@pytest.mark.cpu_only
def test_a_row_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="out of range"):
        ops.take_rows(bf16(np.ones((5, 2))), ints([5]))
