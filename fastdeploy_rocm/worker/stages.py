"""Cuts a step into micro-batches."""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_rocm.parallel_config import share

from .step import Chunk


def split(chunks: Sequence[Chunk], stages: int) -> list[Sequence[Chunk]]:
    """Runs of equally many tokens, in order; some may be empty.

    A chunk may be cut, since each layer takes the micro-batches in turn and so has cached the
    earlier tokens.
    """
    if stages == 1:
        return [chunks]
    total = sum(chunk.end - chunk.start for chunk in chunks)
    parts: list[list[Chunk]] = [[] for _ in range(stages)]
    runs, done = [share(total, stage, stages) for stage in range(stages)], 0
    for chunk in chunks:
        shift = chunk.start - done
        for part, run in zip(parts, runs, strict=True):
            start, end = max(chunk.start, run.start + shift), min(chunk.end, run.stop + shift)
            if (start, end) == (chunk.start, chunk.end):
                part.append(chunk)
            elif start < end:
                first_output = min(max(chunk.first_output, start), end)
                part.append(replace(chunk, start=start, first_output=first_output, end=end))
        done += chunk.end - chunk.start
    return list(parts)
