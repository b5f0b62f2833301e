import numpy as np
import pytest
import reference as ref
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, ints, normal, tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops import gpu

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)
REDUNDANT = ["moe_redundant_topk_select", "noaux_tc_redundant", "get_moe_scores"]
EVERY = ["moe_topk_select", "group_limited_topk", "noaux_tc", *REDUNDANT]


def select(logits, bias, top_k, normalize=True, **more):
    bias = None if bias is None else tensor(bias)
    found = gpu.moe_topk_select(tensor(logits), bias, top_k, normalize, False, **more)
    return tuple(map(array, found))


def tables_of(slots, counts=None, start=0):
    counts = (np.array(slots) >= 0).sum(1) if counts is None else counts
    return ints(slots), ints(counts), ints([start] * len(slots))


def router(name, logits, top_k, tables=None, live=None, normalize=True, fused=False):
    """Any op as a call that gives (ids, weights). Those with groups keep both of two."""
    experts = logits.shape[1]
    x, biased, bias = tensor(logits), tensor(logits), tensor(np.zeros(experts))
    tables = tables or tables_of(np.arange(experts)[:, None])
    rule, width = (2, 2, top_k, normalize, 1.0), tables[0].shape[1]
    more = {"live": None if live is None else ints(live)}
    return {
        "moe_topk_select": lambda: gpu.moe_topk_select(x, bias, top_k, normalize, fused, **more),
        "group_limited_topk": lambda: ops.group_limited_topk(x, *rule, **more),
        "noaux_tc": lambda: gpu.noaux_tc(x, biased, *rule, **more)[2:0:-1],
        "moe_redundant_topk_select": lambda: gpu.moe_redundant_topk_select(
            gating_logits=x,
            expert_id_to_ep_rank_array=tables[0],
            expert_in_rank_num_list=tables[1],
            tokens_per_expert_stats_list=tables[2],
            bias=bias,
            moe_topk=top_k,
            apply_norm_weight=normalize,
            enable_softmax_top_k_fused=fused,
            redundant_ep_rank_num_plus_one=width,
            **more,
        ),
        "noaux_tc_redundant": lambda: gpu.noaux_tc_redundant(
            x, biased, *tables, *rule, width, **more
        )[2:0:-1],
        "get_moe_scores": lambda: ops.get_moe_scores(
            x, 2, 2, top_k, 1.0, bias, normalize, *tables, width, **more
        )[2:0:-1],
    }[name]


def route(*arguments, **more):
    return tuple(map(array, router(*arguments, **more)()))


def assert_picks(ids, weights, expected):
    assert_array_equal(array(ids), expected[0], strict=True)
    assert_allclose(array(weights), expected[1], rtol=1e-5)


@given(st.integers(1, 40), st.integers(1, 130), st.integers(1, 35))
def test_router_logits(tokens, hidden, experts):
    x, weight = (rng.standard_normal((rows, hidden), np.float32) for rows in (tokens, experts))
    logits = array(ops.router_logits(tensor(x), tensor(weight)))
    assert_allclose(logits, ref.linear(x, weight), atol=2e-5)
    assert_array_equal(array(ops.router_logits(tensor(x[-1:]), tensor(weight))), logits[-1:])


@given(st.integers(1, 20), st.integers(1, 70), st.integers(1, 8), st.booleans(), st.booleans())
@example(3, 384, 8, True, True)
def test_topk_select(tokens, experts, top_k, biased, normalize):
    # Few distinct values, so that ties are common. Every biased score is below -1.
    logits = rng.integers(-4, 4, (tokens, experts)).astype(np.float32)
    bias = rng.integers(-2, 2, experts) / 8 - 3 if biased else None
    top_k = min(top_k, experts)
    ids, weights = select(logits, bias, top_k, normalize, scale=2.5)
    expected_ids, expected_weights = ref.topk_select(logits, bias, top_k, normalize)
    assert_array_equal(ids, expected_ids, strict=True)
    assert_allclose(weights, 2.5 * expected_weights, rtol=1e-5)


def test_topk_select_flattens_three_axes_and_checks_k():
    logits = normal(rng, 2, 3, 8)
    assert_array_equal(select(logits, None, 2)[0], select(logits.reshape(6, 8), None, 2)[0])
    with pytest.raises(ValueError, match="moe_topk"):
        select(logits, None, 9)


@given(*(st.integers(1, most) for most in (9, 32, 32, 32, 12)), st.booleans())
@example(9, 32, 8, 4, 8, True)  # DeepSeek-V3
@example(9, 20, 8, 3, 6, False)  # DeepSeek-V2
@example(9, 160, 1, 1, 8, True)  # GLM-4.5
def test_grouped_routing(tokens, size, n_group, topk_group, top_k, normalize):
    experts, topk_group = size * n_group, min(topk_group, n_group)
    choice = n_group, topk_group, min(top_k, size * topk_group)
    rule = *choice, normalize, 2.5
    logits = rng.integers(-9, 9, (tokens, experts)).astype(np.float32) / 4

    expected = ref.grouped_topk(ref.softmax(logits), logits, *rule, best=1)
    assert_picks(*ops.group_limited_topk(tensor(logits), *rule), expected)

    scores = rng.random(logits.shape)
    given_scores, expected = tensor(scores), ref.grouped_topk(scores, logits, *rule)
    returned, weights, ids = gpu.noaux_tc(given_scores, tensor(logits), *rule)
    assert_picks(ids, weights, expected)
    assert returned is given_scores
    assert_allclose(array(returned), ref.spread(*expected, experts), rtol=1e-5)

    x, bias = tensor(logits), rng.standard_normal((1, experts), np.float32) / 8
    expected = ref.grouped_topk(ref.sigmoid(logits), ref.sigmoid(logits) + bias, *rule)
    returned, weights, ids = ops.get_moe_scores(x, *choice, 2.5, tensor(bias), normalize)
    assert_picks(ids, weights, expected)
    assert_allclose(array(returned), ref.spread(*expected, experts), rtol=1e-5)
    assert_array_equal(array(x), logits)


def test_sigmoid_of_huge_logits_without_groups():
    logits, bias = tensor([[-1e30, -200, 0, 200, 1e30]]), tensor(np.zeros(5))
    _, weights, ids = ops.get_moe_scores(logits, -1, 0, 5, 1, bias)
    assert_picks(ids, weights, ([[3, 4, 2, 0, 1]], [[1, 1, 0.5, 0, 0]]))
    _, weights, _ = ops.get_moe_scores(tensor(np.full((1, 5), -200)), 1, 1, 2, 1, bias, True)
    assert array(weights).tolist() == [[0, 0]]


def test_r1_groups_rank_by_their_best_two_or_in_v2_by_their_best():
    scores = np.array([[0.9, 0.1, 0.1, 0.1, 0.6, 0.6, 0.1, 0.1]])
    _, weights, ids = gpu.noaux_tc(tensor(scores), tensor(scores - 2), 2, 1, 2, False, 1.0)
    assert_picks(ids, weights, ([[4, 5]], [[0.6, 0.6]]))
    logits = tensor(np.log(scores / (1 - scores)))
    _, weights, ids = ops.get_moe_scores(logits, 2, 1, 2, 1.0, tensor([-2] * 8))
    assert_picks(ids, weights, ([[4, 5]], [[0.6, 0.6]]))
    found = ops.group_limited_topk(tensor(np.log(scores)), 2, 1, 2, True, 1.0)
    assert_picks(*found, ([[0, 1]], [[0.9, 0.1]]))


def test_r2_routing_stays_in_fp32():
    zeros, bias = np.zeros((1, 4)), [7.000, 7.004, 7.008, 7.012]
    ids, weights = select(zeros, bias, 2)
    assert (ids.tolist(), weights.tolist()) == ([[3, 2]], [[0.5, 0.5]])
    assert array(ops.get_moe_scores(tensor(zeros), 1, 1, 2, 1, tensor(bias))[2]).tolist() == [
        [3, 2]
    ]
    # In bf16 these two logits would be equal.
    logits = ops.router_logits(tensor([[1, 1.001]]), tensor(np.eye(2)))
    assert array(ops.moe_topk_select(logits, None, 1, True)[0]).tolist() == [[1]]


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_r4_a_row_that_is_not_finite(name, bad):
    logits = normal(rng, 5, 12)
    clean = route(name, logits, 8)
    logits[1], logits[2, 0], logits[3, 3:9] = bad, bad, bad
    result = route(name, logits, 8)
    assert all(len(set(row) & set(range(12))) == 8 for row in result[0])
    for found, expected in zip(result, clean, strict=True):
        assert_array_equal(found[[0, 4]], expected[[0, 4]])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_r4_too_few_finite_groups_give_the_first_experts(bad):
    biased = [[9, bad, 1, 2, 3, 4], [9, bad, bad, bad, 3, 4]]
    scores, weights, ids = gpu.noaux_tc(tensor(np.ones((2, 6))), tensor(biased), 3, 2, 4, False, 3)
    expected = np.array([[5, 4, 3, 2], [0, 1, 2, 3]]), [[3] * 4, [0.25] * 4]
    assert_picks(ids, weights, expected)
    assert_array_equal(array(scores), ref.spread(*expected, 6))


@pytest.mark.parametrize("name", EVERY)
def test_r5_padding_rows_stay_minus_one_and_are_not_counted(name):
    logits, tables = normal(rng, 4, 6), tables_of(np.arange(6)[:, None])
    logits[1] = np.nan
    ids, weights = route(name, logits, 3, tables, live=[0, -1, 7, -9])
    assert (ids[1::2] == -1).all()
    assert not weights[1::2].any()
    assert_array_equal((ids[::2], weights[::2]), route(name, logits[::2], 3))
    if name in REDUNDANT:
        assert_array_equal(array(tables[2]), np.bincount(ids[::2].ravel(), minlength=6))
    assert [part.shape for part in route(name, logits[:0], 3, tables, live=[])] == [(0, 3)] * 2


@pytest.mark.parametrize("name", REDUNDANT)
def test_r5_a_table_with_holes_and_wrong_counts(name):
    slots = [[-1, -1], [7, -1], [8, 9], [3, 3], [4, 4], [5, -7]]
    tables = tables_of(slots, [2, 2, 1 << 30, 0, -1, 3])
    ids, weights = route(name, np.tile(np.arange(6, 0, -1), (4, 1)), 6, tables)
    assert np.sort(ids, 0).tolist() == [[-1, 7, slot, -1, -1, 5] for slot in (8, 8, 9, 9)]
    assert_array_equal(weights > 0, ids >= 0)
    assert array(tables[2]).tolist() == [0, 4, 4, 0, 0, 4]


@pytest.mark.parametrize("name", REDUNDANT)
def test_e7_replicas_share_evenly_at_every_position(name):
    # Each token ranks the eight experts in its own order, or all of them in the same one.
    slots = [[e + 8 * r if r < 2 + e % 3 else -1 for r in range(4)] for e in range(8)]
    same = np.tile(np.arange(8.0), (4096, 1))
    for logits in (same, rng.permuted(same, axis=1)):
        tables = tables_of(slots)
        ids, _ = route(name, logits, 8, tables)
        assert_array_equal(ids % 8, ref.best_first(logits))
        assert array(tables[2]).tolist() == [4096] * 8
        for row in map(np.array, slots):
            shares = np.bincount(ids.ravel())[row[row >= 0]]
            assert shares.sum() == 4096
            assert np.ptp(shares) <= 1


@pytest.mark.parametrize("name", REDUNDANT)
@pytest.mark.parametrize("start", [1, 2**31 - 3])
def test_e7_one_token_visits_every_replica_in_a_graph(name, start):
    tables = tables_of([[0, -1, -1], [1, 4, 5], [2, -1, -1], [3, -1, -1]], start=start)
    call = router(name, np.array([[0, 3, 1, 2]]), 1, tables)
    call()
    graph = ops.current_device().graph_set().record(lambda: call()[0])
    assert sorted(array(graph.replay()).item() for _ in range(6)) == [1, 1, 4, 4, 5, 5]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_redundant_softmax_maps_and_counts_under_every_flag(normalize, fused):
    logits, layers = normal(rng, 5, 6), ints(np.ones((3, 6)))
    tables = *tables_of(10 + np.arange(6)[:, None])[:2], layers[1]
    ids, weights = route(REDUNDANT[0], logits, 2, tables, normalize=normalize, fused=fused)
    experts, expected = select(logits, None, 2, normalize)
    assert_array_equal((ids, weights), (10 + experts, expected))
    counted = np.bincount(experts.ravel(), minlength=6)
    assert_array_equal(array(layers), 1 + np.outer([0, 1, 0], counted))


def test_redundant_scores_stay_by_logical_id():
    scores, tables = tensor([[1, 2, 3, 4]] * 2), tables_of([[3], [2], [1], [0]])
    found = gpu.noaux_tc_redundant(
        scores, scores, *tables, 1, 1, 1, False, 2, 1, live=ints([0, -1])
    )
    expected = [[[0, 0, 0, 8], [0] * 4], [[8], [0]], [[0], [-1]], [0, 0, 0, 1]]
    assert [array(part).tolist() for part in found] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_group": 5}, "n_group must"),
        ({"n_group": 64}, "n_group must"),
        ({"topk_group": 9}, "topk_group must"),
        ({"top_k": 17}, "experts in topk_group groups"),
        ({"e_score_correction_bias": None}, "needs a correction bias"),
        ({"expert_in_rank_num_list": None}, "given together"),
        ({"redundant_ep_rank_num_plus_one": 2}, r"rank_array must be int32 \[64, 2\]"),
        ({"redundant_ep_rank_num_plus_one": -1}, "at least 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    slots, counts, counters = tables_of(np.arange(64)[:, None])
    good = {
        "n_group": 8,
        "topk_group": 2,
        "top_k": 16,
        "routed_scaling_factor": 1.0,
        "e_score_correction_bias": tensor(np.zeros(64)),
        "expert_id_to_ep_rank_array": slots,
        "expert_in_rank_num_list": counts,
        "tokens_per_expert_stats_list": counters,
    }
    with pytest.raises(ValueError, match=message):
        ops.get_moe_scores(tensor(np.zeros((1, 64))), **good | change)
