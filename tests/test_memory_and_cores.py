import os

import psutil
import pytest

from fastdeploy_rocm import host
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.worker.budget import (
    CacheBudget,
    StepCost,
    gpu_allowance,
    host_allowance,
    plan_cache,
)

GB = 10**9


def fake_root(root, membership, files):
    for name, content in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert host.usable_cores(fake_root(tmp_path, membership, files)) == cores


def test_free_memory_follows_the_cgroup(tmp_path):
    stat = "anon 500\nactive_file 30\ninactive_file 20"
    files = {"a/memory.max": "1000", "a/memory.current": "600", "a/memory.stat": stat}
    assert host.free_memory(fake_root(tmp_path, "0::/a/b", files)) == 450


def plan(free=10 * GB, **settings):
    config = EngineConfig(model="m", block_size=10, **settings)
    return plan_cache(config, 8000, token_bytes=10**5, allowance=host_allowance(2 * GB, free))


def test_the_cache_takes_at_most_half_of_what_is_left():
    assert plan() == CacheBudget(4000, 8000)
    assert plan(free=3 * GB) == CacheBudget(500, 5000)
    assert plan(max_model_len=95, max_num_seqs=2) == CacheBudget(20, 95)
    assert plan(num_gpu_blocks_override=3) == CacheBudget(3, 30)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"free": 2 * GB}, "too little memory: the model needs"),
        ({"free": 3 * GB, "max_model_len": 6000}, "max_model_len=6000 needs"),
        ({"num_gpu_blocks_override": 4001}, "num_gpu_blocks_override=4001 needs"),
        ({"max_model_len": 8001}, "context is 8000"),
    ],
)
def test_what_does_not_fit_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        plan(**settings)


def test_a_gpus_cache_fills_its_share():
    def blocks(free, utilization):
        allowance = gpu_allowance(18 * GB, free * GB, 100 * GB, utilization, StepCost(9, 2 * GB))
        return plan_cache(EngineConfig(model="m", block_size=10), 80, 10**5, allowance).num_blocks

    assert (blocks(99, 0.9), blocks(99, 0.5), blocks(50, 0.9)) == (69_731, 29_731, 24_731)
    with pytest.raises(ValueError, match=r"model needs 18.27 GB.*gpu_memory_utilization=0.1"):
        blocks(99, 0.1)
    with pytest.raises(ValueError, match=r"max_num_batched_tokens=9 needs 2.00 GB.*leaves 1.73 GB"):
        blocks(99, 0.2)


def test_a_new_cache_is_not_touched():
    before = psutil.Process().memory_info().rss
    cache = ops.new_kv_cache(1 << 20, 8, 64)
    assert psutil.Process().memory_info().rss - before < cache.size / 10
