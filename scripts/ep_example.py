"""One MoE layer under expert parallelism, from a Paddle script, on CPUs or AMD GPUs.

mpiexec -n 2 python scripts/ep_example.py
"""

from types import SimpleNamespace

import numpy as np
from paddle import Tensor

from fastdeploy_rocm import distributed
from fastdeploy_rocm.config import MoEPhase
from fastdeploy_rocm.distributed import dp_utils
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.moe.ep import EPDecoderRunner, EPPrefillRunner
from fastdeploy_rocm.model_executor.ops.exchange import localize

HIDDEN, WIDTH, EXPERTS_PER_RANK, TOP_K, CAP = 256, 64, 4, 3, 8

group = distributed.init().ep
device, rank, size = group.device, group.rank, group.world_size
experts = EXPERTS_PER_RANK * size


def random_bf16(seed: int, *shape: int) -> Tensor:
    return device.fetch(ops.bf16_tensor(np.random.default_rng(seed).normal(0, 0.2, shape)))


def load(ids: range) -> ops.PackedExperts:
    packed = ops.PackedExperts(len(ids), HIDDEN, WIDTH, device)
    for slot, expert in enumerate(ids):
        packed.write_gate(random_bf16(3 * expert, WIDTH, HIDDEN), expert=slot)
        packed.write_up(random_bf16(3 * expert + 1, WIDTH, HIDDEN), expert=slot)
        packed.write_down(random_bf16(3 * expert + 2, HIDDEN, WIDTH), expert=slot)
    return packed


own_slots = range(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)
own_experts = load(own_slots)
router = ops.pack_weight(random_bf16(1000, experts, HIDDEN))
layer = SimpleNamespace(
    redundant_table_manger=None, topk_method="greedy", gate_correction_bias=None
)
prefill = EPPrefillRunner(TOP_K, HIDDEN, experts, "mixed", CAP, size, rank, ep_group=group)
decoder = EPDecoderRunner(TOP_K, HIDDEN, experts, "mixed", CAP, size, rank, ep_group=group)


def decode(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """This rank's experts take its own tokens while the others' are on their way."""
    if not group.has_fixed_exchange:  # which gives each rank's tokens a place of their own
        rows, picks, handle = decoder.dispatch(x, ids, weights, by_expert=False)
        return decoder.combine(ops.expert_ffn(rows, picks, own_experts), ids, weights, handle)
    early: list[Tensor] = []
    rows, picks, handle = decoder.dispatch(
        x,
        ids,
        weights,
        by_expert=False,
        meanwhile=lambda: early.append(ops.expert_ffn(x, localize(ids, own_slots), own_experts)),
    )
    others = ops.to_array(picks).copy()
    others[rank * CAP : (rank + 1) * CAP] = -1
    done = ops.expert_ffn(rows, device.fetch(ops.share_array(others)), own_experts)
    first = rank * CAP * TOP_K
    done[first : first + early[0].shape[0]].copy_(early[0], False)
    return decoder.combine(done, ids, weights, handle)


for tokens in (40 - 7 * (rank % 5), 1 + rank % CAP):
    x = random_bf16(2000 + rank, tokens, HIDDEN)
    counts = dp_utils.exchange_counts(
        group, tokens, 1, MoEPhase("prefill" if tokens > CAP else "decode")
    )
    ids, weights = prefill.moe_select(layer, ops.linear(x, router, fp32_out=True))

    if counts.phase == "prefill":
        rows, local_ids, _, _, handle, _ = prefill.dispatch(x, ids, weights)
        y, _ = prefill.combine(ops.expert_ffn(rows, local_ids, own_experts), handle, None)
    else:
        y = decode(x, ids, weights)

    # Every rank checks every rank's result against all experts in one place.
    x, ids, weights, y = (
        dp_utils.all_gather_rows(each, counts.tokens, group) for each in (x, ids, weights, y)
    )
    expected = ops.moe_combine(ops.expert_ffn(x, ids, load(range(experts))), ids, weights)
    if not np.array_equal(ops.to_array(y), ops.to_array(expected)):
        raise SystemExit(f"rank {rank}: the {counts.phase} exchange changed the result")
    print(f"rank {rank}, {counts.phase}, tokens {counts.tokens}: same bits as one rank", flush=True)
