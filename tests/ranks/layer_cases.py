"""One MoE layer on each rank's own tokens."""

import os

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, bf16, normal, tensor

from fastdeploy_rocm import distributed
from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.dp_utils import TokenLayout
from fastdeploy_rocm.model_executor.layers.norm import Normed
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.models import read_family
from fastdeploy_rocm.parallel_config import ParallelConfig

X = normal(np.random.default_rng(0), 9, 72)


def load_layer(groups):
    checkpoint = Checkpoint.open(os.environ["MODEL"])
    config, family = read_family(checkpoint)
    plan = LoadPlan(groups)
    layer = family(plan, config).layers[1].mlp
    plan.run(checkpoint.weight_files(), 1)
    return layer


def output(groups, layer, factor, renormalize):
    layer.routed_scaling_factor, layer.renormalize = factor, renormalize
    layout = TokenLayout(groups, [len(X)] * groups.lockstep.world_size)
    x = Normed(None, layout.take(bf16(X)), layout.take(tensor(X)))
    return array(layout.gather(layer(x, layout), groups.tp))


def check_r3_p7(groups, single):
    layer, shared = load_layer(groups), array(single[1].run_shared(bf16(X)))
    is_whole = groups.config.layer_mode == "all2all" or groups.world.world_size == 1
    step = np.abs(shared).max() * 2**-6
    assert_allclose(output(groups, layer, 0, True), shared, atol=0 if is_whole else step)
    for renormalize in (True, False):
        once, scaled = (output(groups, layer, factor, renormalize) for factor in (1, 2.5))
        assert np.abs(once - shared).mean() > step
        assert_allclose(scaled - shared, 2.5 * (once - shared), atol=np.abs(scaled).max() * 2**-5)
        if is_whole:
            assert_array_equal(scaled, output(*single, 2.5, renormalize))


def every_path():
    world = distributed.init().world
    alone = Groups.alone(world.device)
    single = alone, load_layer(alone)
    check_r3_p7(alone, single)
    for size, tp in [(2, 1), (2, 2), (4, 1), (4, 2)]:
        for path in (
            {"num_max_dispatch_tokens_per_rank": 1},
            {"num_max_dispatch_tokens_per_rank": 9},
            {"moe_comm": "reduce_scatter"},
            {"moe_comm": "all_reduce"},
        ):
            sizes = {"tensor_parallel_size": tp, "data_parallel_size": size // tp}
            config = ParallelConfig(**sizes, **path, enable_expert_parallel=True)
            check_r3_p7(Groups(config, world.block(size)), single)
