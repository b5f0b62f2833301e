"""A checked prompt and how to complete it: plain data, which can cross to the engine's process."""

from array import array
from dataclasses import dataclass, replace

from fastdeploy_rocm.worker.step import Sampling

from .grammar import Grammars
from .rules import Rules, RuleSpec
from .sampling_params import MAX_SEED
from .sequence import Sequence

# Spreads the seeds of a request's completions, so that they differ from those of seed + 1.
SEED_STRIDE = 0x1E3779B97F4A7C15


@dataclass(frozen=True)
class Job:
    token_ids: list[int]
    n: int
    sampling: Sampling
    min_tokens: int
    max_tokens: int
    stop_ids: tuple[int, ...]
    rules: RuleSpec | None

    def sequences(self, grammars: Grammars) -> list[Sequence]:
        """Raises ValueError if the grammar does not compile."""
        spec, prompt = self.rules, array("i", self.token_ids)
        compiled = grammars.compile(spec.grammar) if spec and spec.grammar else None
        return [
            Sequence(
                token_ids=prompt[:],
                prompt_length=len(prompt),
                sampling=replace(
                    self.sampling,
                    seed=(self.sampling.seed + choice * SEED_STRIDE) & MAX_SEED,
                    prompt_logprobs=self.sampling.prompt_logprobs if choice == 0 else None,
                ),
                min_tokens=self.min_tokens,
                max_tokens=self.max_tokens,
                stop_ids=self.stop_ids,
                rules=Rules(spec, grammars, compiled) if spec else None,
            )
            for choice in range(self.n)
        ]
