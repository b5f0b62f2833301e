"""From fp32 logits [rows, vocabulary] to token ids and log-probabilities."""

from paddle import Tensor

from .library import run_op


def sample(logits: Tensor, reals: Tensor, integers: Tensor, lists: Tensor) -> Tensor:
    """One int32 id for each row, or -1 where its logits are not finite.

    reals: fp32 [rows, 6]: temperature, top_p, min_p, and the repetition, presence and frequency
        penalties.
    integers: int64 [rows, 7]: seed, position, top_k, then the offsets in `lists` at which the row's
        prompt, its output and its banned ids begin, and at which they end.
    lists: int32 token ids. A row without penalties may leave its prompt and output empty.
    """
    return run_op("fd_sample", logits, reals, integers, lists)[0]


def adjust_logits(
    logits: Tensor, allowed: Tensor, starts: Tensor, ids: Tensor, biases: Tensor
) -> Tensor:
    """A copy with -inf where a row's bit in int32 `allowed` is clear, and with biases added.

    Row r has the distinct int32 `ids` and the fp32 `biases` in `starts[r:r + 2]`.
    """
    return run_op("fd_adjust", logits, allowed, starts, ids, biases)[0]


def top_logprobs(logits: Tensor, chosen: Tensor, top: int) -> list[Tensor]:
    """Ids and log-probabilities [rows, 1 + top], the chosen id first; and its rank, from 1."""
    return run_op("fd_logprobs", logits, chosen, top)
