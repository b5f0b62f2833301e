import numpy as np
import pytest
import reference as ref
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import array, ints, tensor

from fastdeploy_rocm.model_executor import ops

pytestmark = pytest.mark.usefixtures("isa")
rng = np.random.default_rng(0)


def sample(
    logits, seeds=(0,), positions=(0,), *, top_k=0, prompt=(), output=(), banned=(), **reals
):
    """Draws from one row of logits for each seed and position."""
    neutral = {
        "temperature": 1,
        "top_p": 1,
        "min_p": 0,
        "repetition": 1,
        "presence": 0,
        "frequency": 0,
    }
    bounds = np.cumsum([0, len(prompt), len(output), len(banned)])
    integers = [(seed, position, top_k, *bounds) for seed in seeds for position in positions]
    logits, reals = (
        tensor(np.tile(row, (len(integers), 1)))
        for row in (logits, list((neutral | reals).values()))
    )
    return array(
        ops.sample(logits, reals, tensor(integers, np.int64), ints([*prompt, *output, *banned]))
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_p": 0.7},
        {"top_p": 0.13, "temperature": 4.0},
        {"top_k": 5},
        {"top_k": 300, "temperature": 5.0},
        {"min_p": 0.1},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.05, "temperature": 1.5},
    ],
)
def test_draws_follow_the_distribution(options):
    logits = np.round(np.random.default_rng(1).standard_normal(700) * 6).astype(np.float32) / 2
    seeds = 5 if ops.current_device().is_gpu else 100  # an emulated draw takes milliseconds
    expected = ref.sampling_distribution(logits, **options) * seeds * 200
    counts = np.bincount(sample(logits, range(seeds), range(200), **options), minlength=700)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert (np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2).all()


@given(st.integers(1, 1000))
def test_greedy_takes_the_lowest_id_among_equals(vocab):
    logits = rng.integers(-9, -5, vocab).astype(np.float32)
    for options in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}):
        assert set(sample(logits, range(3), **options)) == {logits.argmax()}


def test_a_draw_depends_on_its_seed_and_position_alone():
    logits = rng.standard_normal(5000)
    together = sample(logits, range(4), range(4), top_p=0.9)
    assert len(set(together)) > 12
    assert sample(logits, [2], [3], top_p=0.9)[0] == together[11]


@given(
    st.sampled_from([0.5, 1, 2]),
    st.sampled_from([-1, 0, 0.5]),
    st.sampled_from([-0.5, 0, 1]),
    st.integers(-3, 0),
)
def test_penalties_and_bans(repetition, presence, frequency, shift):
    logits = rng.standard_normal(12).astype(np.float32) + shift
    prompt, output, banned = (
        rng.integers(12, size=6),
        rng.integers(12, size=8),
        rng.integers(12, size=2),
    )
    expected, seen, counts = logits.copy(), [*prompt, *output], np.bincount(output, minlength=12)
    expected[seen] = np.where(logits > 0, logits / repetition, logits * repetition)[seen]
    expected -= presence * (counts > 0) + frequency * counts
    expected[banned] = -np.inf
    lists = {"prompt": prompt, "output": output, "banned": banned}
    penalties = {"repetition": repetition, "presence": presence, "frequency": frequency}
    assert sample(logits, temperature=0, **lists, **penalties)[0] == expected.argmax()


@pytest.mark.parametrize("logits", [[0, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_give_no_token(logits):
    assert sample(logits)[0] == -1


@pytest.mark.cpu_only
def test_an_id_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        sample([0, 1], banned=[2])


@given(st.integers(1, 3000), st.integers(0, 20))
def test_top_logprobs(vocab, top):
    logits = np.round(rng.standard_normal((3, vocab)) * 20).astype(np.float32) / 4
    chosen, top = rng.integers(vocab, size=3), min(top, vocab)
    ids, logprobs, ranks = map(array, ops.top_logprobs(tensor(logits), ints(chosen), top))
    order = ref.best_first(logits)
    assert_array_equal(ids, np.column_stack([chosen, order[:, :top]]))
    assert_allclose(logprobs, np.take_along_axis(ref.log_softmax(logits), ids, 1), atol=4e-6)
    assert_array_equal(ranks, 1 + (order == chosen[:, None]).argmax(1))


@given(st.integers(1, 5000))
def test_adjust_logits(vocab):
    logits, allowed = rng.standard_normal((3, vocab), np.float32), rng.random((3, vocab)) < 0.7
    words = np.packbits(np.pad(allowed, ((0, 0), (0, -vocab % 32))), 1, "little").view(np.int32)
    ids = [vocab - 1, vocab // 2]
    result = ops.adjust_logits(
        tensor(logits), ints(words), ints([0, 1, 1, 2]), ints(ids), tensor([2, -3])
    )
    logits[[0, 2], ids] += [2, -3]
    assert_array_equal(array(result), np.where(allowed, logits, -np.inf))
