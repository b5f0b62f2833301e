"""A prompt and its completions: reads sequences as they advance, and makes outputs of them."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fastdeploy_rocm.validation import FieldError
from fastdeploy_rocm.worker.step import Scores

from .job import Job
from .outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, TokenLogprobs
from .sequence import Sequence
from .text_stream import Detokenizer, StopStrings
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class TextOptions:
    tokenizer: Tokenizer | None
    stop: list[str]
    keep_stop: bool
    shown: Mapping[int, str]  # special tokens that are not left out


def _logprobs(scores: Scores, tokenizer: Tokenizer | None) -> TokenLogprobs:
    ranks = [scores.rank, *range(1, len(scores.token_ids))]
    return {
        token: Logprob(logprob, rank, tokenizer.text_of(token) if tokenizer else None)
        for token, logprob, rank in zip(scores.token_ids, scores.logprobs, ranks, strict=True)
    }


class _Completion:
    def __init__(self, index: int, sequence: Sequence, options: TextOptions) -> None:
        self.sequence = sequence
        # The text is kept in pieces, since adding to one string would copy it for every token.
        self._so_far, self._pieces = CompletionOutput(index), list[str]()
        self._tokenizer = tokenizer = options.tokenizer
        self._shown = options.shown
        self._text = Detokenizer(tokenizer, sequence.token_ids[-1]) if tokenizer else None
        self._stops = StopStrings(options.stop, options.keep_stop)

    @property
    def finished(self) -> bool:
        return self._so_far.finish_reason is not None

    def whole(self) -> CompletionOutput:
        return replace(self._so_far, text="".join(self._pieces))

    def read(self) -> CompletionOutput | None:
        """What is new since the last call."""
        if self.finished:
            return None
        sequence, done = self.sequence, len(self._so_far.token_ids)
        # Taken before the tokens, which another thread may be adding to.
        reason = sequence.finish_reason
        if reason == "error":
            if sequence.rules and sequence.rules.fault:
                raise FieldError("guided_decoding", sequence.rules.fault)
            raise ValueError(
                "no token can be sampled: the model's logits are not finite, so its weights are "
                "probably damaged"
            )
        new = CompletionOutput(self._so_far.index)
        new.logprobs = None if sequence.sampling.logprobs is None else []
        for count, token in enumerate(
            sequence.token_ids[sequence.prompt_length + done :], done + 1
        ):
            new.token_ids.append(token)
            if new.logprobs is not None:
                scores = sequence.scores.pop(sequence.prompt_length + count - 1)
                new.logprobs.append(_logprobs(scores, self._tokenizer))
            piece = ""
            if self._text and token not in sequence.stop_ids:
                piece = self._shown.get(token) or self._text.add(token)
            new.text += self._stops.add(piece) if count > sequence.min_tokens else piece
            if self._stops.matched:
                sequence.abort()
                reason = "stop"
                break
        if reason:
            new.text += self._stops.flush()
            new.finish_reason = reason
        self._so_far.extend(CompletionOutput(new.index, "", new.token_ids, new.logprobs, reason))
        self._pieces.append(new.text)
        return new if new.token_ids or reason else None


class Request:
    def __init__(
        self,
        index: int,
        prompt: str | None,
        job: Job,
        sequences: list[Sequence],
        options: TextOptions,
    ) -> None:
        self.job, self.sequences = job, sequences
        self._index, self._prompt, self._tokenizer = index, prompt, options.tokenizer
        self._id = uuid.uuid4().hex
        self._prompt_ids = sequences[0].token_ids.tolist()
        self._completions = [_Completion(i, s, options) for i, s in enumerate(sequences)]
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        self._metrics = RequestMetrics(time.time())

    @property
    def finished(self) -> bool:
        return self._metrics.finished_time is not None

    def read(self, choice: int) -> RequestOutput | None:
        """What one completion has added since the last call."""
        new = self._completions[choice].read()
        if new is None:
            return None
        self._metrics.first_token_time = self._metrics.first_token_time or time.time()
        if new.finish_reason and all(each.finished for each in self._completions):
            self._metrics.finished_time = time.time()

        output = self._output([new])
        sequence = self.sequences[choice]
        if sequence.sampling.prompt_logprobs is not None and self._prompt_logprobs is None:
            scores = map(sequence.scores.pop, range(1, sequence.prompt_length))
            self._prompt_logprobs = [None, *(_logprobs(each, self._tokenizer) for each in scores)]
            output.prompt_logprobs = self._prompt_logprobs
        return output

    def result(self) -> RequestOutput:
        output = self._output([completion.whole() for completion in self._completions])
        output.prompt_logprobs = self._prompt_logprobs
        return output

    def _output(self, choices: list[CompletionOutput]) -> RequestOutput:
        return RequestOutput(
            request_id=self._id,
            prompt_index=self._index,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_ids,
            choices=choices,
            finished=self.finished,
            num_cached_tokens=self.sequences[0].cached_tokens or 0,
            metrics=self._metrics,
        )
