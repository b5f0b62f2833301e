import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastdeploy_rocm.eplb import initial_placement, rebalance_experts


def busiest(load, table, ranks):
    """[layers]: the busiest rank's load over the mean, with even splits."""
    shares = [w[row] / np.bincount(row)[row] for w, row in zip(load, table, strict=True)]
    loads = np.reshape(shares, (len(load), ranks, -1)).sum(2)
    return loads.max(1) / loads.mean(1)


def check_plan(plan, experts, groups, nodes, ranks):
    table, slots, counts = plan
    assert slots.shape == (len(table), experts, counts.max())
    assert counts.min() >= 1
    for row, of_expert, copies in zip(table, slots, counts, strict=True):
        assert_array_equal(np.bincount(row, minlength=experts), copies)
        for expert, own in enumerate(of_expert):
            wanted = np.flatnonzero(row == expert).tolist()
            assert own.tolist() == wanted + [-1] * (len(own) - len(wanted))
        assert all(len(set(held)) == len(held) for held in row.reshape(ranks, -1))
        divides = groups % nodes == experts % groups == ranks % nodes == 0
        if divides and len(row) // ranks <= experts // nodes:
            for held in row.reshape(nodes, -1):
                assert len(set(held // (experts // groups))) == groups // nodes


@st.composite
def problems(draw):
    """Two loads, from smooth to a few picks or none, and any layout that can hold them."""
    rng = np.random.default_rng(draw(st.integers(0, 1 << 16)))
    groups, nodes = draw(st.sampled_from([(1, 1), (4, 2), (6, 3), (2, 2), (3, 2), (1, 2)]))
    experts = groups * draw(st.integers(1, 5)) + draw(st.sampled_from([0, 0, 0, 1]))
    ranks = nodes * draw(st.integers(1, 4)) + draw(st.sampled_from([0, 0, 0, 1]))
    fewest = -(-experts // ranks)
    slots = ranks * min(experts, fewest + draw(st.sampled_from([0, 1, 1, 2, 5, 30])))
    scale = np.array([1000, 30, 0.3, 0])[:, None]
    return rng.poisson(scale * rng.lognormal(0, 1.5, (2, 4, experts))), slots, groups, nodes, ranks


@settings(max_examples=150)
@given(problems())
def test_plans_are_valid_and_replans_are_sparing(problem):
    (first, second), *layout = problem
    experts, ranks = first.shape[1], layout[-1]
    plan = rebalance_experts(first, *layout)
    check_plan(plan, experts, *layout[1:])
    old = plan[0]
    assert_array_equal(rebalance_experts(first[1:2], *layout)[0], old[1:2])
    assert_array_equal(rebalance_experts(first, *layout, old)[0], old)

    plan = rebalance_experts(second, *layout, current=old)
    check_plan(plan, experts, *layout[1:])
    for load, was, now in zip(second, old, plan[0], strict=True):
        if (was != now).any():
            assert busiest([load], [now], ranks) < busiest([load], [was], ranks)
        for before, after in zip(was.reshape(ranks, -1), now.reshape(ranks, -1), strict=True):
            assert_array_equal(np.isin(before, after), before == after)


@settings(max_examples=100)
@given(problems(), st.none() | st.integers(1, 100))
def test_a_placement_that_breaks_the_rules_is_repaired(problem, decode_picks):
    (load, _), slots, *layout = problem
    experts, rng = load.shape[1], np.random.default_rng(0)
    rows = np.hstack(
        [np.tile(np.arange(experts), (4, 1)), rng.integers(0, experts, (4, slots - experts))]
    )
    plan = rebalance_experts(
        load, slots, *layout, rng.permuted(rows, axis=1), decode_picks=decode_picks
    )
    check_plan(plan, experts, *layout)


@pytest.mark.parametrize(("groups", "nodes"), [(1, 1), (8, 4)])
def test_a_large_model_stays_balanced_with_few_moves(groups, nodes):
    rng = np.random.default_rng(0)
    load, other = rng.lognormal(0, 1, (2, 12, 256))
    noisy, layout = load * rng.normal(1, 0.05, load.shape), (288, groups, nodes, 32)
    table = rebalance_experts(load, *layout)[0]
    assert (busiest(load, table, 32) < 1.002 * busiest(load, table, nodes)).all()
    for new, most_moved in ((noisy, 0.1), (other, 0.6)):
        again, afresh = (rebalance_experts(new, *layout, old)[0] for old in (table, None))
        assert 0 < (again != table).mean() < most_moved
        assert busiest(new, again, 32).mean() < 1.025 * busiest(new, afresh, 32).mean()


def test_noise_moves_nothing_if_asked_but_skew_still_does():
    rng, old = np.random.default_rng(0), initial_placement(50, 32, 40, 4)
    even, skewed = rng.poisson(4, (50, 32)), rng.poisson([40] * 8 + [4] * 24, (50, 32))

    def changed(load, ignore_noise):
        table = rebalance_experts(load, 40, 1, 1, 4, old, ignore_noise=ignore_noise)[0]
        return (table != old).any(1).mean()

    assert changed(even, True) < 0.05
    assert changed(even, False) > 0.9
    assert changed(skewed, True) == 1


def test_copies_go_to_the_hottest_experts_and_reach_every_rank():
    load = np.random.default_rng(0).lognormal(0, 0.7, (20, 64))
    for current in (None, initial_placement(20, 64, 72, 8)):
        table, _, counts = rebalance_experts(load, 72, 1, 1, 8, current)
        assert (counts[np.arange(20), load.argmax(1)] > 1).all()
        shared = (np.take_along_axis(counts, table, 1) > 1).reshape(20, 8, 9)
        assert shared.any(2).mean() > 0.98


def test_a_plan_for_decode_evens_out_the_experts_awake():
    load = np.random.default_rng(0).lognormal(0, 1.5, (8, 64))
    awake = 1 - (1 - load / load.sum(1, keepdims=True)) ** 96
    plain, tuned = (rebalance_experts(load, 72, 1, 1, 8, decode_picks=n)[0] for n in (None, 96))
    assert busiest(awake, tuned, 8).max() < 1.01 < busiest(awake, plain, 8).min()


@given(st.integers(1, 20), st.integers(1, 6), st.data())
def test_the_initial_placement(experts, ranks, data):
    slots = ranks * data.draw(st.integers(-(-experts // ranks), experts))
    table = initial_placement(2, experts, slots, ranks)
    assert set(table[1]) == set(range(experts))
    assert_array_equal(
        rebalance_experts(np.zeros((2, experts)), slots, 1, 1, ranks, table)[0], table
    )
    assert_array_equal(initial_placement(1, slots, slots, ranks), [range(slots)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_replicas": 8}, "nearest valid number of redundant experts is 1$"),
        ({"num_replicas": 6}, "nearest valid number of redundant experts is 1$"),
        ({"num_replicas": 13}, "nearest valid number of redundant experts is 4$"),
        ({"num_replicas": 27}, "two copies of an expert on one rank.* at most 16$"),
        ({"num_gpus": 0}, "ranks must be at least 1"),
        ({"num_nodes": 0}, "nodes must be at least 1"),
        ({"decode_picks": 0}, "decode_picks must be at least 1"),
        ({"weight": [1] * 8}, r"weight must be numbers \[layers, experts\]"),
        ({"weight": [[np.nan] * 8]}, "finite"),
        ({"weight": [[-1] * 8]}, "not negative"),
        ({"current": [range(8)]}, r"current must be integers of shape \(1, 9\)"),
        ({"current": [range(9)]}, "current holds 8"),
        ({"current": [[0] * 9]}, "no slot for expert 1"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    valid = {"weight": [[1] * 8], "num_replicas": 9, "num_groups": 1, "num_nodes": 1, "num_gpus": 3}
    with pytest.raises(ValueError, match=message):
        rebalance_experts(**valid | change)


def test_planning_and_reports_do_not_import_paddle():
    modules = ", ".join(f"fastdeploy_rocm.eplb.{name}" for name in ("load_file", "report", "trace"))
    program = f"import sys, {modules}; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
