"""What the rest of the program knows of a loaded model. Plain data only."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_rocm.eplb.orders import ExpertFacts

RECENT_SECONDS = 10


@dataclass(frozen=True)
class Work:
    flops: int
    bytes_read: int


@dataclass(frozen=True)
class ModelCost:
    """Counts of the whole model's weights."""

    dense: int  # that every token meets, before the head
    head: int
    expert: int  # in one routed expert
    picks: int  # routed experts that one token meets, in all layers
    # The bytes of the first three, with their scales.
    dense_bytes: int
    head_bytes: int
    expert_bytes: int
    # In all layers: the products between a query and a cached token, and that token's bytes.
    pair: int
    token_bytes: int
    layers: int

    def step(self, tokens: int, sampled: int, experts_read: int) -> Work:
        """Of the weights alone, with every token passing every layer."""
        products = tokens * (self.dense + self.picks * self.expert) + sampled * self.head
        weights = self.dense_bytes + experts_read * self.expert_bytes
        return Work(2 * products, weights + (self.head_bytes if sampled else 0))

    def whole_step(self, spans: Sequence[range], sampled: int, experts_read: int) -> Work:
        """For sequences' tokens at these positions, with attention and the cache.

        Of the last layer it counts only the sampled tokens.
        """
        tokens = sum(map(len, spans))
        weights, head = self.step(tokens, sampled, experts_read), 2 * sampled * self.head
        attention = self.pair * sum(len(span) * (span.start + span.stop + 1) for span in spans)
        share = 1 - (1 - sampled / tokens) / self.layers
        cache = self.token_bytes * sum(span.stop for span in spans)
        return Work(
            round((weights.flops - head + attention) * share) + head, weights.bytes_read + cache
        )


@dataclass(frozen=True)
class Facts:
    """The sizes are those of one replica, and the threads and weights those of one rank."""

    device: str
    is_gpu: bool
    isa: str
    num_threads: int
    ranks: int
    vocab_size: int
    max_model_len: int
    num_blocks: int
    max_step_tokens: int
    weight_bytes: int
    cost: ModelCost
    experts: ExpertFacts | None = None  # with EPLB

    @property
    def hardware(self) -> str:
        return self.device if self.ranks == 1 else f"{self.ranks} ranks of {self.device}"


@dataclass(frozen=True)
class Rates:
    """What the hardware can do."""

    flops: float
    bandwidth: float


@dataclass
class RoleTimes:
    """Under AFD: the seconds of all steps, and those in which each role's busiest rank worked."""

    steps: float = 0.0
    attention: float = 0.0
    ffn: float = 0.0
    # The same over the latest steps, as shares.
    attention_share: float = 0.0
    ffn_share: float = 0.0

    def add(self, step: float, attention: float, ffn: float) -> None:
        weight = min(1.0, step / min(self.steps + step, RECENT_SECONDS))
        self.attention_share += weight * (attention / step - self.attention_share)
        self.ffn_share += weight * (ffn / step - self.ffn_share)
        self.steps += step
        self.attention += attention
        self.ffn += ffn
