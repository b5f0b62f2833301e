"""FastDeploy's two variants of log-probabilities. They are rarely asked for, so NumPy serves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastdeploy_rocm.model_executor import ops

from .step import Sampling

if TYPE_CHECKING:
    from paddle import Tensor


def rescored(logits: "Tensor", rows: Sequence[Sampling]) -> "Tensor":
    """The logits from which each row's log-probabilities are to be taken."""
    wanted = [
        (index, row)
        for index, row in enumerate(rows)
        if row.logprobs is not None and (row.temp_scaled_logprobs or row.top_p_normalized_logprobs)
    ]
    if not wanted:
        return logits
    values = ops.to_array(logits)
    with np.errstate(all="ignore"):
        for index, row in wanted:
            own = values[index]
            if row.temp_scaled_logprobs and row.temperature > 0:
                own[:] = (own.astype(np.float64) - own.max()) / row.temperature
            if row.top_p_normalized_logprobs and row.top_p < 1:
                order = np.argsort(-own, kind="stable")
                masses = np.cumsum(np.exp(own[order] - own.max()), dtype=np.float64)
                own[order[1 + np.searchsorted(masses, row.top_p * masses[-1]) :]] = -np.inf
    return ops.device_of(logits).fetch(ops.share_array(values))
