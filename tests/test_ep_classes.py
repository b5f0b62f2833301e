"""FastDeploy's EP classes over mocks of DeepEP, and over the real Buffer on one rank."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import array, bf16, normal, tensor, topk_select

from fastdeploy_rocm.config import MoEPhase
from fastdeploy_rocm.distributed.deep_ep import Buffer
from fastdeploy_rocm.eplb.tables import RedundantExpertManger
from fastdeploy_rocm.model_executor.layers.moe import ep

UPSTREAM = Path(__file__).parents[2] / "shared" / "upstream" / "test_ep.py"
GROUP = SimpleNamespace(world_size=4)


@pytest.mark.skipif(not UPSTREAM.exists(), reason="FastDeploy's test is not beside the project")
def test_fastdeploys_own_test_passes_unchanged():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", UPSTREAM]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stdout


@pytest.fixture
def fake(monkeypatch):
    """A mock of the Buffer class, which accepts only calls that the real one would."""
    kind = mock.create_autospec(Buffer)
    for configs, size in ((kind.get_dispatch_config, 10), (kind.get_combine_config, 20)):
        configs.return_value.get_nvl_buffer_size_hint.return_value = size
        configs.return_value.get_rdma_buffer_size_hint.return_value = 40 - size
    kind.get_low_latency_rdma_size_hint.return_value = 100
    kind.get_low_latency_rdma_size_hint_two_stage.return_value = 200
    kind.get_low_latency_nvl_size_hint_two_stage.return_value = 300
    monkeypatch.setattr(ep, "deep_ep", SimpleNamespace(Buffer=kind))
    yield kind
    ep.DeepEPBufferManager.set_engine(None)


@pytest.mark.parametrize(
    ("role", "phase", "ranks", "two_stage", "sizes", "queue_pairs"),
    [
        ("mixed", "prefill", 2, False, (20, 100), 32),
        ("mixed", "decode", 4, True, (300, 200), 24),
        ("prefill", "prefill", 4, True, (20, 30), 24),
        ("decode", "decode", 8, False, (20, 100), 8),
        ("decode", "decode", 32, False, (20, 100), 4),
    ],
)
def test_a_buffer_is_sized_for_its_role(fake, role, phase, ranks, two_stage, sizes, queue_pairs):
    ep.DeepEPBuffer(GROUP, 16, 64, ranks, 8, role, MoEPhase(phase), two_stage).create_buffer()
    fake.assert_called_once_with(GROUP, *sizes, low_latency_mode=True, num_qps_per_rank=queue_pairs)
    assert fake.return_value.set_num_sms.called == (role == "mixed")


def test_the_manager_frees_and_remakes_the_buffer(fake):
    runner = ep.EPDecoderRunner(2, 16, 6, "mixed", 8, 4, redundant_experts_num=2, ep_group=GROUP)
    runner.clean_low_latency_buffer()
    fake.return_value.clean_low_latency_buffer.assert_called_once_with(8, 16, 8)
    ep.DeepEPBufferManager.clear_buffer()
    fake.return_value.destroy.assert_called_once_with()
    with pytest.raises(RuntimeError, match="DeepEP buffer not initialized"):
        runner.dispatch("x", "ids", "weights")
    ep.DeepEPBufferManager.recreate_buffer()
    assert (fake.call_count, runner.ep_engine.deepep_engine) == (2, fake.return_value)


def test_prefill_lays_out_every_slot_and_combines_by_pick(fake):
    buffer = fake.return_value
    buffer.get_dispatch_layout.return_value = "ranks", "hosts", "slots", "mask", "event"
    buffer.combine.return_value = "sum", None, "done"
    runner = ep.EPPrefillRunner(2, 16, 6, "mixed", 8, 4, redundant_experts_num=2, ep_group=GROUP)
    assert (
        runner.dispatch("x", "ids", "weights", x_scale_tensor="scales")
        is buffer.dispatch.return_value
    )
    assert buffer.get_dispatch_layout.call_args.args == ("ids", 8)
    sent = buffer.dispatch.call_args.kwargs
    assert (sent["x"], sent["previous_event"]) == (("x", "scales"), "event")
    assert runner.combine("rows", "handle", None) == ("sum", "done")
    assert buffer.combine.call_args.kwargs["per_pick"] is True


@pytest.mark.parametrize("two_stage", [False, True])
def test_the_decoders_callable_runs_between_send_and_hook(fake, two_stage):
    buffer, events = fake.return_value, []

    def sending(*results):
        def send(*_, **__):
            events.append("send")
            return *results, lambda: events.append("hook")

        return send

    buffer.low_latency_dispatch.side_effect = sending("x", "n", "handle", None)
    buffer.low_latency_dispatch_two_stage.side_effect = sending("x", "n", None, "handle", None)
    buffer.low_latency_combine.side_effect = sending("sum", None)
    buffer.low_latency_combine_two_stage.side_effect = sending("sum", None)
    runner = ep.EPDecoderRunner(2, 16, 8, "mixed", 8, use_internode_ll_two_stage=two_stage)
    shared = {"meanwhile": lambda: events.append("shared")}
    assert runner.dispatch("x", "ids", "weights", **shared) == ("x", "n", "handle")
    assert runner.combine("rows", "ids", "weights", "handle", **shared) == "sum"
    assert events == ["send", "shared", "hook"] * 2
    assert buffer.low_latency_combine_two_stage.called == two_stage


def test_a_runner_on_one_rank_routes_to_slots_and_back():
    logits, x = np.split(normal(np.random.default_rng(0), 5, 12), [4], 1)
    tables = RedundantExpertManger(4, 1, 0, 1)
    tables.set_layer(0, [3, 2, 1, 0])
    layer = SimpleNamespace(
        redundant_table_manger=tables,
        layer_idx=0,
        topk_method="greedy",
        gate_correction_bias=None,
        fd_config=SimpleNamespace(eplb_config=SimpleNamespace(redundant_experts_num=0)),
    )
    runner = ep.EPDecoderRunner(2, 8, 4, "mixed", 5)
    ids, weights = runner.moe_select(layer, tensor(logits))
    assert_array_equal(array(ids), 3 - topk_select(logits, None, 2, True)[0])
    rows, counts, handle = runner.dispatch(bf16(x), ids, weights)
    assert (rows.shape, array(counts).sum()) == ([4, 5, 8], 10)
    assert_array_equal(array(runner.combine(rows, ids, weights, handle)), x)


def test_only_assignment_checks_a_phase():
    phase = MoEPhase("anything")
    with pytest.raises(ValueError, match="'prefill' or 'decode'"):
        phase.phase = "anything"
    phase.phase = "decode"
    assert phase.phase == "decode"
