"""What the rest of the program knows of a loaded model. Plain data only."""

from dataclasses import dataclass

from fastdeploy_rocm.eplb.orders import ExpertFacts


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

    def step(self, tokens: int, sampled: int, experts_read: int) -> Work:
        products = tokens * (self.dense + self.picks * self.expert) + sampled * self.head
        weights = self.dense + experts_read * self.expert + (self.head if sampled else 0)
        return Work(2 * products, 2 * weights)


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
