import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import array, bf16, normal

from fastdeploy_rocm.model_executor import ops

pytestmark = pytest.mark.cpu_only
rng = np.random.default_rng(0)


@pytest.fixture
def product():
    ops.set_num_threads(3)
    x, weight = bf16(normal(rng, 4, 64)), ops.pack_weight(bf16(normal(rng, 640, 64)))
    return lambda: array(ops.skinny_gemm(x, weight))


def test_the_instruction_sets_are_those_of_the_cpu():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    needs = {"avx512_bf16": "avx512_bf16", "avx512": "avx512vl", "avx2": "avx2"}
    assert ops.supported_isas() == [*(isa for isa in needs if needs[isa] in flags), "portable"]
    with pytest.raises(ValueError, match=r"FD_CPU_ISA .*portable.* 'mmx'"):
        ops.set_isa("mmx")


def test_deferred_ops_run_after_all_their_python_and_report_their_errors():
    table, ids = ops.pack_weight(bf16(normal(rng, 10, 16))), np.array([1, 2], np.int32)
    shared, graphs = ops.share_array(ids), ops.cpu().graph_set()

    def forward(later):
        rows = ops.embedding(shared, table)
        ids[:] = later
        return rows

    deferred = array(graphs.run_deferred(lambda: forward([7, 3])))
    assert_array_equal(deferred, array(ops.embedding(shared, table)))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        graphs.run_deferred(lambda: forward([7, 10]))
    ids[:] = 7, 3
    assert_array_equal(array(forward([0, 0])), deferred)


def test_a_graph_reads_its_inputs_again_and_spares_other_tensors():
    table = ops.pack_weight(bf16(normal(rng, 10, 16)))
    ids = np.array([1, 2], np.int32)
    shared = ops.share_array(ids)

    def forward():
        return ops.take_rows(ops.embedding(shared, table), ops.share_array(swap))

    swap = np.array([1, 0], np.int32)
    graph = ops.cpu().graph_set().record(forward)
    kept = [forward() for _ in range(3)]
    before = array(kept[0])
    ids[:] = 7, 3
    assert_array_equal(array(graph.replay()), array(forward()))
    assert (array(graph.output) != before).any()
    for tensor in kept:
        assert_array_equal(array(tensor), before)
    ids[0] = 10
    with pytest.raises(ValueError, match="outside the vocabulary"):
        graph.replay()


def test_callers_on_several_threads_while_the_pool_is_resized(product):
    expected = product()

    def work(index):
        ops.set_num_threads(1 + index % 5)
        return all((product() == expected).all() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_compute(product):
    expected = product()
    if (child := os.fork()) == 0:
        ops.set_num_threads(2)
        os._exit(0 if (product() == expected).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
