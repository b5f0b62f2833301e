"""What ops do on a GPU alone. tests/ops runs there too."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from reference import array, bf16, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.check.compare import graphs_read_fresh_inputs

rng = np.random.default_rng(0)


def test_results_stay_on_the_device_and_devices_do_not_mix():
    x, weight = bf16(normal(rng, 2, 8)), bf16(normal(rng, 3, 8))
    assert ops.skinny_gemm(x, weight).place.is_custom_place()
    assert ops.skinny_gemm(x.cpu(), weight.cpu()).place.is_cpu_place()
    for arguments in [
        (x, weight.cpu()),
        (x.cpu(), ops.pack_weight(weight)),
        (x, ops.pack_weight(weight.cpu())),
        (x, weight, tensor(np.ones(3)).cpu()),
        (bf16(np.ones((0, 8))).cpu(), weight),
        (bf16(np.ones((0, 8))), ops.pack_weight(weight.cpu())),
    ]:
        with pytest.raises(ValueError, match=r"devices: (cpu and rocm:0|rocm:0 and cpu)$"):
            ops.skinny_gemm(*arguments)


def test_a_graph_that_misses_an_upload_is_noticed(monkeypatch):
    gpu = ops.find_gpu()
    assert graphs_read_fresh_inputs(gpu)
    order, upload = gpu.input_buffer([7], np.int32)
    stale = upload(7, 7)
    monkeypatch.setattr(gpu, "input_buffer", lambda *_: (order.copy(), lambda *_: stale))
    assert not graphs_read_fresh_inputs(gpu)


@pytest.mark.parametrize("outside", [-1, 1 << 30])
def test_latent_attention_touches_no_memory_for_an_index_out_of_range(outside):
    cache, ones = ops.new_latent_cache(16, 8, 8), tensor(np.ones((1, 16)))
    norm, table = (tensor(np.ones(8)), 0.0), tensor(np.ones((1, 8)))
    queries = ops.latent_cache(ones, ones, *norm, table, ints([outside]), cache, 1)
    assert not array(cache).any()
    for layout in [
        ([outside], [0, 1], [0, 1], [0]),
        ([0], [0, 1], [0, 0], [0]),
        ([3], [0, 1], [0, outside], [0]),
        ([0], [0, 1], [0, 1], [outside]),
    ]:
        assert not array(ops.latent_attention(*queries, cache, *map(ints, layout), 16, 1.0)).any()


def test_ops_follow_paddles_stream():
    x, weight = bf16(normal(rng, 2, 600)), bf16(normal(rng, 30, 600))
    expected, stream = array(ops.skinny_gemm(x, weight)), paddle.device.Stream()
    with paddle.device.stream_guard(stream):
        result = ops.skinny_gemm(x, weight)
    stream.synchronize()
    assert_array_equal(array(result), expected)


@pytest.mark.parametrize("outside", [-2, 1 << 30])
def test_an_index_out_of_range_touches_no_memory(outside):
    table = ops.pack_weight(bf16(np.ones((4, 8))))
    assert array(ops.embedding(ints([outside, 1]), table)).tolist() == [[0] * 8, [1] * 8]
    assert not array(ops.take_rows(tensor(np.ones((2, 9))), ints([outside]))).any()
    x, ids = bf16(np.ones((1, 8))), tensor([[outside]], np.int64)
    assert not array(ops.expert_ffn(x, ids, ops.PackedExperts(2, 8, 8))).any()

    cache, ones = ops.new_kv_cache(16, 1, 8), tensor(np.ones((1, 24)))
    queries = ops.rotary_cache(ones, tensor(np.ones((1, 8))), ints([outside]), cache, 1)
    assert not array(cache).any()
    for layout in [
        ([outside], [0, 1], [0, 1], [0]),
        ([0], [0, outside], [0, 1], [0]),
        ([3], [0, 1], [0, outside], [0]),
        ([0], [0, 1], [0, 1], [outside]),
    ]:
        attended = ops.paged_attention(queries, cache, *map(ints, layout), 16, 1.0)
        assert array(attended).shape == (1, 8)

    logits, reals = tensor([[0, 1]]), tensor([[0, 1, 0, 1, 0, 0]])
    integers = tensor([[0, 0, 0, 0, 0, 1, 2]], np.int64)
    assert array(ops.sample(logits, reals, integers, ints([outside] * 2))).tolist() == [1]
    assert np.isnan(array(ops.top_logprobs(logits, ints([outside]), 1)[1])).all()
