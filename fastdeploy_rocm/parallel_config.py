"""How a model is spread over ranks, and which layouts a model allows."""

from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from fastdeploy_rocm.eplb_config import FLAGS, EplbConfig, Redundant, Steps, own_keys
from fastdeploy_rocm.validation import Integer, NameOrPath, Real, Settings, from_json

MAX_RANKS = 1024
Ranks = Annotated[Integer, Field(ge=1, le=MAX_RANKS)]


def _addresses(value: object) -> object:
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        return value
    addresses = [str(IPv4Address(str(part).strip())) for part in parts if str(part).strip()]
    if len(set(addresses)) < len(addresses):
        raise ValueError("an address is listed twice")
    return tuple(addresses)


def _mode(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _eplb_keys(value: object) -> object:
    keys = from_json(value)
    return own_keys(keys) if isinstance(keys, dict) else keys


def share(total: int, index: int, parts: int) -> range:
    """One of the most even runs that `total` items can be cut into, the longer ones first."""
    size, longer = divmod(total, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


@dataclass(frozen=True)
class ModelShape:
    heads: int
    kv_heads: int
    experts: int
    least_width: int  # of any FFN
    vocab: int


class AfdConfig(Settings):
    num_attention_ranks: Ranks
    num_ffn_ranks: Ranks
    num_afd_stages: Integer = Field(default=2, ge=1, le=4)
    afd_role: Annotated[Literal["attention", "ffn"], BeforeValidator(_mode)] | None = None


class ParallelConfig(Settings):
    tensor_parallel_size: Ranks = 1
    """Ranks that share out one replica's attention heads."""

    data_parallel_size: Ranks = 1
    """Replicas of attention, each with its own requests and KV cache."""

    enable_expert_parallel: bool = False
    """Spread whole experts over all TP x DP ranks, instead of slicing each within a replica."""

    moe_comm: Annotated[
        Literal["auto", "all2all", "reduce_scatter", "all_reduce"], BeforeValidator(_mode)
    ] = "auto"
    """all2all, reduce_scatter, all_reduce, or auto: all2all under EP, else all_reduce."""

    logits_tp_size: Ranks | None = None
    """Ranks that share out the embedding and the logits. Default: tensor_parallel_size."""

    dense_mlp_tp_size: Ranks | None = None
    """Ranks that share out a dense MLP. Default: tensor_parallel_size."""

    num_max_dispatch_tokens_per_rank: Integer | None = Field(default=None, ge=1, le=4096)
    """The most tokens on a rank for the low-latency exchange. Default: config.json's, or 128."""

    use_internode_ll_two_stage: bool = False
    """In decode too, send a token to another host once, and fan it out there."""

    enable_fp8_dispatch: bool = False
    """Send tokens to their experts in FP8, which halves the bytes and changes the results."""

    enable_eplb: bool = False
    """Move experts between ranks while serving, to even out their load. No output changes."""

    num_redundant_experts: Redundant | None = None
    """Extra copies of busy experts in each layer. Default: the fewest that fill all ranks."""

    eplb_window_size: Steps | None = None
    """The steps of load that a plan is made for. Default: 1000."""

    eplb_step_interval: Steps | None = None
    """Steps from the end of one rebalance to the next. Default: 3000."""

    eplb_log_balancedness: bool = False
    """Log each step's balancedness."""

    eplb_load_file: NameOrPath | None = None
    """A file in which the load is saved, and by which experts are placed at the next start."""

    eplb_config: Annotated[EplbConfig | None, BeforeValidator(_eplb_keys)] = None
    """JSON, with vLLM's or FastDeploy's keys."""

    afd_config: Annotated[AfdConfig | None, BeforeValidator(from_json)] = None
    """JSON: num_attention_ranks, num_ffn_ranks, num_afd_stages, and this host's afd_role."""

    ips: Annotated[tuple[str, ...], BeforeValidator(_addresses)] | None = None
    """The hosts' IPv4 addresses, with commas, the same on each. The first takes the requests."""

    master_port: Integer = Field(default=29500, ge=1, le=65535)
    """The port on the first of ips at which the other hosts join."""

    step_timeout: Real = Field(default=300, ge=1, le=1e6)
    """Seconds after which a rank that has not finished a step counts as frozen."""

    @property
    def attention_ranks(self) -> int:
        """They come first. Without AFD they are all the ranks."""
        if self.afd_config:
            return self.afd_config.num_attention_ranks
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def replicas(self) -> int:
        return self.attention_ranks // self.tensor_parallel_size

    @property
    def world_size(self) -> int:
        return self.attention_ranks + (self.afd_config.num_ffn_ranks if self.afd_config else 0)

    @property
    def stages(self) -> int:
        return self.afd_config.num_afd_stages if self.afd_config else 1

    @property
    def has_roles(self) -> bool:
        """Whether each host has one role of AFD."""
        return bool(self.afd_config and self.afd_config.afd_role)

    @property
    def ranks_by_host(self) -> list[range]:
        if self.has_roles and self.hosts == 2:
            return [range(self.attention_ranks), range(self.attention_ranks, self.world_size)]
        return [share(self.world_size, host, self.hosts) for host in range(self.hosts)]

    @property
    def host_of(self) -> list[int]:
        """For each rank."""
        return [host for host, ranks in enumerate(self.ranks_by_host) for _ in ranks]

    @property
    def hosts(self) -> int:
        return len(self.ips or ()) or 1

    @property
    def ep_size(self) -> int:
        """The ranks among which whole experts are spread."""
        if self.afd_config:
            return self.afd_config.num_ffn_ranks
        return self.world_size if self.enable_expert_parallel else 1

    @property
    def layer_mode(self) -> str:
        if self.afd_config:
            return "all2all"
        if self.moe_comm == "auto" or self.world_size == 1:
            return "all2all" if self.ep_size > 1 else "all_reduce"
        return self.moe_comm

    @property
    def logits_size(self) -> int:
        return self.logits_tp_size or self.tensor_parallel_size

    @property
    def dense_size(self) -> int:
        return self.dense_mlp_tp_size or self.tensor_parallel_size

    @property
    def low_latency_tokens(self) -> int:
        return self.num_max_dispatch_tokens_per_rank or 128

    @property
    def eplb(self) -> EplbConfig:
        """`eplb_config`, with the settings that have flags of their own."""
        config = self.eplb_config or EplbConfig()
        keys = {name: getattr(config, name) for name in config.model_fields_set}
        for flag, key in FLAGS.items():
            value = getattr(self, flag)
            if value is not None and value is not False and keys.setdefault(key, value) != value:
                raise ValueError(f"{flag} is {value}, but eplb_config has {keys[key]}")
        return EplbConfig(**keys)

    def redundant_experts(self, experts: int) -> int:
        given = self.eplb.num_redundant_experts
        return -experts % self.ep_size if given is None and self.enable_eplb else given or 0

    @property
    def lockstep_size(self) -> int:
        """The ranks that take each step together: a replica's, or all if replicas share layers."""
        tp = self.tensor_parallel_size
        is_shared = self.afd_config or max(self.ep_size, self.logits_size, self.dense_size) > tp
        return self.world_size if is_shared else tp

    def _check_afd(self, afd: AfdConfig) -> None:
        tp, ranks = self.tensor_parallel_size, afd.num_attention_ranks
        if ranks % tp or self.data_parallel_size not in (1, ranks // tp):
            raise ValueError(
                f"num_attention_ranks must be TP x DP, such as {tp * self.data_parallel_size}"
            )
        if self.moe_comm not in ("auto", "all2all") or self.dense_mlp_tp_size not in (None, 1):
            raise ValueError(
                "afd_config runs all FFNs whole: leave out moe_comm and dense_mlp_tp_size"
            )
        if self.use_internode_ll_two_stage:
            raise ValueError(
                "afd_config sends tokens directly: leave out use_internode_ll_two_stage"
            )
        if self.enable_eplb and afd.num_ffn_ranks == 1:
            raise ValueError("enable_eplb needs two or more FFN ranks")
        if afd.afd_role and self.hosts == 1:
            raise ValueError("afd_role needs ips, with the attention hosts and then the FFN hosts")
        hosts = self.ranks_by_host
        if afd.afd_role and self.hosts == 2:
            return
        if self.world_size % self.hosts or (afd.afd_role and ranks % len(hosts[0])):
            raise ValueError(
                f"{ranks} attention and {afd.num_ffn_ranks} FFN ranks cannot be shared equally by "
                f"{self.hosts} hosts; two hosts that each set afd_role can run any numbers"
            )

    @model_validator(mode="after")
    def _is_consistent(self) -> "ParallelConfig":
        tp, world = self.tensor_parallel_size, self.world_size
        if world > MAX_RANKS:
            raise ValueError(f"the layout has {world} ranks, and the limit is {MAX_RANKS}")
        if self.afd_config:
            self._check_afd(self.afd_config)
            world = self.attention_ranks
        elif world % self.hosts:
            dp = next(
                n
                for n in range(1, 2 * world * self.hosts)
                if n * tp > world and n * tp % self.hosts == 0
            )
            raise ValueError(
                f"TP x DP = {world} cannot be shared equally by the {self.hosts} hosts of ips; "
                f"data_parallel_size={dp} can"
            )
        sizes = [n for n in range(1, world + 1) if world % n == 0 and not (n % tp and tp % n)]
        for name in ("logits_tp_size", "dense_mlp_tp_size"):
            if getattr(self, name) not in (None, *sizes):
                raise ValueError(
                    f"{name} must divide TP x DP, and be a divisor or a multiple of TP: "
                    f"use {' or '.join(map(str, sizes))}"
                )
        if self.moe_comm == "all2all" and not (self.enable_expert_parallel or self.afd_config):
            raise ValueError("moe_comm=all2all needs enable_expert_parallel")
        for name in ("enable_fp8_dispatch", "use_internode_ll_two_stage", "enable_eplb"):
            if getattr(self, name) and self.layer_mode != "all2all":
                raise ValueError(
                    f"{name} needs the all-to-all exchange: enable_expert_parallel on two or more "
                    "ranks, with moe_comm=auto"
                )
        if (self.eplb.num_redundant_experts or self.eplb.load_file) and not self.enable_eplb:
            raise ValueError(
                "redundant experts and a load file need enable_eplb, as a setting of its own"
            )
        return self

    def require_fit(self, model: ModelShape) -> None:
        """Raises ValueError, with the nearest layout that works, unless this one does."""
        if (fault := self._misfit(model)) is None:
            return
        if self.afd_config:
            raise ValueError(
                f"{fault}; under AFD, TP must suit the heads and num_ffn_ranks divide the experts"
            )
        tp, world, ep = self.tensor_parallel_size, self.world_size, self.enable_expert_parallel
        options = [
            (abs(t * d - world), t * d > world, abs(t - tp), t, d)
            for t in range(1, 2 * world + 1)
            for d in range(1, 2 * world // t + 1)
            if t * d % self.hosts == 0
        ]
        for with_ep in (ep and model.experts > 0, False):
            for *_, t, d in sorted(options):
                settings: dict[str, Any] = {"tensor_parallel_size": t, "data_parallel_size": d}
                other = ParallelConfig(**settings, enable_expert_parallel=with_ep)
                if other._misfit(model) is None and (t * d > 1 or not with_ep):
                    flags = " --enable-expert-parallel" if with_ep else ""
                    raise ValueError(
                        f"{fault}; a layout that works is --tensor-parallel-size {t} "
                        f"--data-parallel-size {d}{flags}"
                    )

    def _misfit(self, model: ModelShape) -> str | None:
        tp = self.tensor_parallel_size
        if model.heads % tp or (model.kv_heads % tp and tp % model.kv_heads):
            return (
                f"{model.heads} attention heads with {model.kv_heads} KV heads cannot be shared "
                f"out among {tp} tensor-parallel ranks"
            )
        if self.enable_expert_parallel and not model.experts:
            return "the model has no experts for enable_expert_parallel"
        if model.experts % self.ep_size and not self.enable_eplb:  # which checks its own slots
            spare = f"--enable-eplb --num-redundant-experts {-model.experts % self.ep_size}"
            return (
                f"{self.ep_size} ranks can share {model.experts} experts equally only with {spare}"
            )
        slices = max(self.dense_size, 1 if self.layer_mode == "all2all" else max(tp, self.ep_size))
        if slices > model.least_width or self.logits_size**2 > model.vocab:
            return "the model's layers are too narrow for that many slices"
        return None
