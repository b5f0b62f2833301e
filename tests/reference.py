"""Each op in plain NumPy and float64, and conversions for comparing with it."""

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_rocm.model_executor import ops

BF16_STEP = 2.0**-8  # the largest relative error of rounding to bf16


def to_bf16(array):
    return np.asarray(array, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def normal(rng, *shape):
    """Values that bf16 holds exactly."""
    return to_bf16(rng.standard_normal(shape))


def bf16(array):
    return ops.current_device().fetch(ops.bf16_tensor(np.array(array)))


def tensor(values, dtype=np.float32):
    return paddle.to_tensor(np.asarray(values, dtype))


def ints(values):
    return tensor(values, np.int32)


array = ops.to_array


def linear(x, weight, bias=None):
    return x.astype(np.float64) @ weight.astype(np.float64).T + (0 if bias is None else bias)


def rms_norm(x, weight, epsilon):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def log_softmax(x):
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def softmax(x):
    return np.exp(log_softmax(x))


def best_first(scores):
    return np.argsort(-scores, axis=-1, kind="stable")


def topk_select(logits, bias, top_k, normalize):
    probabilities = softmax(logits)
    ids = best_first(probabilities + (0 if bias is None else bias))[:, :top_k]
    weights = np.take_along_axis(probabilities, ids, 1)
    return ids, weights / (weights.sum(1, keepdims=True) if normalize else 1)


def sigmoid(x):
    return (1 + np.tanh(x.astype(np.float64) / 2)) / 2


def grouped_topk(scores, biased, n_group, topk_group, top_k, normalize, scale, best=2):
    """A group ranks by the sum of its `best` biased scores."""
    groups = biased.reshape(len(biased), n_group, biased.shape[1] // n_group)
    places = best_first(np.sort(groups)[..., -best:].sum(-1)).argsort()
    kept = np.where(places[..., None] < topk_group, groups, -np.inf)
    ids = best_first(kept.reshape(biased.shape))[:, :top_k]
    weights = np.take_along_axis(scores, ids, 1)
    return ids, scale * weights / (weights.sum(1, keepdims=True) + 1e-20 if normalize else 1)


def spread(ids, weights, experts):
    scores = np.zeros((len(ids), experts))
    np.put_along_axis(scores, ids, weights, 1)
    return scores


def gated_inner(x, gate, up):
    gated = linear(x, gate)
    return gated / (1 + np.exp(-gated)) * linear(x, up)


def rotate(heads, positions, frequencies):
    """heads: [T, heads, D]."""
    angles = np.float32(positions)[:, None, None] * frequencies
    x, y = np.split(heads.astype(np.float64), 2, -1)
    turned = (x + 1j * y) * np.exp(1j * angles.astype(np.float64))
    return np.concatenate([turned.real, turned.imag], -1)


def causal_attention(queries, keys, values, scale):
    """[T, heads, D] and [T, kv_heads, D] -> [T, heads, D]."""
    sharing = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(x, sharing, 1).transpose(1, 0, 2) for x in (keys, values))
    scores = queries.transpose(1, 0, 2).astype(np.float64) @ keys.transpose(0, 2, 1) * scale
    weights = softmax(np.where(np.tri(len(queries), dtype=bool), scores, -np.inf))
    return (weights @ values).transpose(1, 0, 2)


def sampling_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = best_first(logits)
    ranked = softmax(logits[order][: top_k or None] / temperature)
    ranked = ranked * (np.cumsum(ranked) - ranked < top_p) * (ranked >= min_p * ranked[0])
    probabilities = np.zeros(len(logits))
    probabilities[order[: len(ranked)]] = ranked / ranked.sum()
    return probabilities
