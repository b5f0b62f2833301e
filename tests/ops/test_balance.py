"""The choice of replicas, and the tables that it reads."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from reference import array, ints, tensor

from fastdeploy_rocm.eplb import initial_placement, invert_placement, rebalance_experts
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.worker.experts_manager import RedundantExpertManger


def counted(ids, size):
    return np.bincount(ids[ids >= 0], minlength=size)


def choose(hands, row, ranks, decode, device=None):
    """Each hand's slots, and the load that each call recorded."""
    device, experts = device or ops.current_device(), row.max() + 1

    def put(values, dtype=np.int32):
        return device.fetch(tensor(values, dtype))

    counts = put([counted(hand, experts) for hand in hands])
    tables = [put(table[0]) for table in invert_placement(row[None], experts)]
    slots, loads = [], []
    for rank, hand in enumerate(hands):
        load, ids = put(np.ones(len(row))), put(hand, np.int64)
        arguments = ids, counts, *tables, rank, len(row) // ranks, decode, load
        slots.append(array(ops.choose_replicas(*arguments, ranks=ranks)))
        loads.append(array(load) - 1)
    return slots, loads


@st.composite
def steps(draw, most_tokens):
    """Uneven hands of skewed picks, some of them -1, under a plan for another load."""
    rng = np.random.default_rng(draw(st.integers(0, 1 << 16)))
    experts, ranks = draw(st.integers(1, 12)), draw(st.integers(1, 5))
    slots = ranks * draw(st.integers(-(-experts // ranks), experts))
    row = rebalance_experts(rng.lognormal(0, 1, (1, experts)), slots, 1, 1, ranks)[0][0]
    sizes = draw(st.lists(st.integers(0, most_tokens), min_size=1, max_size=3))
    odds = rng.dirichlet(np.ones(experts + 1))
    return [rng.choice(experts + 1, (size, 3), p=odds) - 1 for size in sizes], row, ranks


@given(st.integers(0, 2000), st.integers(1, 8), st.integers(1, 1100))
def test_count_picks(tokens, top_k, experts):
    ids = np.random.default_rng(tokens).integers(-1, experts, (tokens, top_k))
    counts = array(ops.count_picks(tensor(ids, np.int64), experts))
    assert counts.dtype == np.int32
    assert_array_equal(counts, counted(ids, experts))


@given(steps(400), st.booleans())
def test_each_pick_gets_a_slot_of_its_expert_and_all_ranks_agree(step, decode):
    hands, row, ranks = step
    slots, loads = choose(hands, row, ranks, decode)
    on_cpu = choose(hands, row, ranks, decode, ops.cpu())[0]
    for hand, chosen, wanted, load in zip(hands, slots, on_cpu, loads, strict=True):
        assert_array_equal(np.where(chosen < 0, chosen, row[chosen]), hand)
        assert_array_equal(chosen, wanted)
        assert_array_equal(load, counted(np.concatenate(slots), len(row)))
    # Which rank holds a token does not matter.
    assert_array_equal(
        choose([np.concatenate(hands)], row, ranks, decode)[0][0], np.concatenate(slots)
    )


@given(steps(400))
def test_prefill_nears_the_best_split(step):
    hands, row, ranks = step
    busiest = choose(hands, row, ranks, False)[1][0].reshape(ranks, -1).sum(1).max()
    picks, held = counted(np.concatenate(hands), row.max() + 1), row.reshape(ranks, -1)
    # The best split is bound only by sets of ranks, and the experts that lie nowhere else.
    best = max(
        (picks.sum() - picks[np.unique(held[~np.array(inside)])].sum()) / sum(inside)
        for inside in product([True, False], repeat=ranks)
        if any(inside)
    )
    assert best <= busiest <= 1.03 * best + 2


@given(steps(3))
def test_decode_wakes_one_copy_and_as_few_experts_as_can_be(step):
    hands, row, ranks = step
    awake = np.flatnonzero(choose(hands, row, ranks, True)[1][0])
    picked = set(np.concatenate(hands).ravel()) - {-1}
    assert sorted(row[awake]) == sorted(picked)
    held = row.reshape(ranks, -1)
    best = max(
        -(-len(picked - set(held[~np.array(inside)].ravel())) // sum(inside))
        for inside in product([True, False], repeat=ranks)
        if any(inside)
    )
    assert np.bincount(awake // held.shape[1], minlength=1).max() == best


def test_decode_passes_work_along_a_chain_of_ranks():
    # Only the last rank has room, and no single move lowers the busiest rank.
    row = np.array([3, 4, 0, 0, 5, 1, 1, 6, 2, 2, 7, 8])
    for order in product(range(3), repeat=3):
        if len(set(order)) == 3:
            renamed = np.array([*order, *range(3, 9)])[row]
            load = choose([np.arange(8)[:, None]], renamed, 4, True)[1][0]
            assert load.reshape(4, 3).sum(1).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 1}, "rank must be one of the rows"),
        ({"ranks": 1}, "slots must hold every expert"),
        ({"ranks": 1025}, "at most 1024 ranks"),
        ({"load": [0] * 3}, r"load must be int32 \[4\]"),
        ({"replica_counts": [2, 1]}, r"replica_counts must be int32 \[3\]"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        small_choice(**change)


def small_choice(ids=(0, 1, 2), **change):
    arguments = {"counts": [[1, 1, 1]], "expert_to_slots": [[0, 3], [1, -1], [2, -1]]}
    arguments |= {"replica_counts": [2, 1, 1], "load": [0] * 4, "rank": 0, "ranks": 2} | change
    tensors = {name: ints(value) for name, value in arguments.items() if isinstance(value, list)}
    picks = tensor([ids], np.int64)
    return array(ops.choose_replicas(picks, slots_per_rank=2, decode=False, **arguments | tensors))


@pytest.mark.parametrize(
    "change",
    [
        {"ids": (0, 1, 3)},
        {"ids": (0, 1, -2)},
        {"replica_counts": [1 << 30, 1, 1]},
        {"expert_to_slots": [[0, 1 << 30], [1, -1], [-7, -1]]},
    ],
)
def test_an_index_out_of_range_never_reaches_memory(change):
    if ops.current_device().is_gpu:
        assert set(small_choice(**change)[0]) <= {-1, 0, 1, 2, 3}
    else:
        with pytest.raises(ValueError, match="out of range"):
            small_choice(**change)


def test_a_graph_follows_the_tables_and_adds_to_their_counters():
    manager, device = RedundantExpertManger([8, 4], 3, 4, 4), ops.current_device()
    _, to_slots, copies, _ = manager.get_ep_rank_to_expert_id_list_by_layer(1)
    picks = np.random.default_rng(0).integers(0, 8, (20, 2))
    ids, loads = tensor(picks, np.int64), device.zeros([3, 12], np.int32)
    load = loads[1]

    def step():
        counts = ops.count_picks(ids, 8).reshape([1, 8])
        return ops.choose_replicas(ids, counts, to_slots, copies, 0, 3, False, load, ranks=4)

    graph = device.graph_set().record(step)
    first = array(graph.replay())
    assert_array_equal(manager.placement[1][first], picks)
    row = np.array([7, 6, 5, 7, 4, 3, 7, 2, 1, 7, 0, 1])
    manager.set_layer(1, row)
    second = array(graph.replay())
    assert_array_equal(row[second], picks)
    assert_array_equal(array(loads)[1], 2 * counted(first, 12) + counted(second, 12))

    expected = initial_placement(3, 8, 12, 4)
    expected[1] = row
    stats, slots, table, counts = manager.get_expert_tokens_stats(verbose=True)
    assert (stats == 1).all()
    assert_array_equal(table, expected)
    assert_array_equal(array(manager.model_ep_rank_to_expert_id_list), expected)
    assert slots[1, 7].tolist() == [0, 3, 6, 9, -1]
    assert counts[1].tolist() == [1, 2, 1, 1, 1, 1, 1, 4]


def test_the_manager_installs_a_plan_whole_or_not_at_all():
    manager = RedundantExpertManger(8, 2, 4, 4)
    views = manager.get_ep_rank_to_expert_id_list(1)
    table, slots, counts = rebalance_experts([[1] * 7 + [50], [50] + [1] * 7], 12, 1, 1, 4)
    for wrong, name in [
        ((table[:1], slots, counts), "rank_expert_list must be"),
        ((table, slots[::-1], counts), "logical_to_physical_map"),
        ((table, slots[..., :1], counts), "logical_to_physical_map"),
        ((table, slots, counts[::-1]), "expert_count"),
    ]:
        with pytest.raises(ValueError, match=name):
            manager.update_expert_rank_table(*wrong)
    with pytest.raises(ValueError, match="no slot for expert 7"):
        manager.set_layer(1, np.arange(12) % 7)
    with pytest.raises(ValueError, match="layer must lie in 0 to 1"):
        manager.set_layer(-1, table[0])
    assert_array_equal(array(views[0]), initial_placement(1, 8, 12, 4)[0])

    slots[1, 0] = slots[1, 0, ::-1].copy()
    manager.update_expert_rank_table(table, slots, counts, clear_stat=False)
    padded = np.pad(slots[1], ((0, 0), (0, 1)), constant_values=-1)
    for view, expected in zip(views, (table[1], padded, counts[1], [1] * 8), strict=True):
        assert array(view).dtype == np.int32
        assert_array_equal(array(view), expected)
    stats, *rest = manager.get_expert_tokens_stats(clear_stat=True)
    assert (stats.sum(), rest, array(views[3]).sum()) == (16, [None] * 3, 0)
