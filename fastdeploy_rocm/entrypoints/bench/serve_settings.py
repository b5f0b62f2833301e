"""The settings of `fastdeploy bench serve`, under FastDeploy's and vLLM's names."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from fastdeploy_rocm.validation import Integer, Real, Settings

Metric = Literal["ttft", "tpot", "itl", "e2el"]
Percentile = Annotated[float, Field(ge=0, le=100)]
_USUAL_METRICS: tuple[Metric, ...] = ("ttft", "tpot", "itl")


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _pairs(value: object) -> object:
    if not isinstance(value, list):
        return value
    pairs = [word.split(":") for word in " ".join(value).replace(",", " ").split()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("expected NAME:MILLISECONDS, such as ttft:500")
    return dict(pairs)


class Target(Settings):
    """Which server to measure."""

    host: str = "127.0.0.1"
    """The server's name or address."""

    port: Integer = Field(default=8000, ge=1, le=65535)
    """The server's port."""

    base_url: str | None = None
    """Such as http://host:8000, instead of host and port."""

    backend: Literal["openai", "openai-chat"] | None = None
    """openai or openai-chat. Default: by the endpoint, else openai-chat only for sharegpt."""

    endpoint: str | None = Field(default=None, pattern="^/")
    """Default: /v1/completions or /v1/chat/completions, by the backend."""

    model: str | None = None
    """The name to send. Default: the first that the server lists."""

    api_key: str | None = None
    """Default: OPENAI_API_KEY, else FD_API_KEY."""

    @property
    def root_url(self) -> str:
        if self.base_url is not None:
            return self.base_url.rstrip("/").removesuffix("/v1")
        host = f"[{self.host.strip('[]')}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"


class Dataset(Settings):
    """What to ask."""

    dataset_name: Literal["random", "text", "sharegpt"] | None = None
    """random, text (as in bench throughput) or sharegpt. Default: random, or sharegpt by a path."""

    dataset_path: Path | None = None
    """A ShareGPT file."""

    tokenizer: str | None = None
    """A Hub name or folder. Default: the model's name."""

    num_prompts: Integer = Field(default=1000, ge=1, le=1_000_000)
    """Requests to send."""

    random_input_len: Integer = Field(default=1024, ge=1, le=1 << 24)
    """Tokens in each random or text prompt."""

    random_output_len: Integer = Field(default=128, ge=1, le=1 << 24)
    """Tokens to ask for after each random or text prompt."""

    random_range_ratio: Real = Field(default=0.0, ge=0, lt=1)
    """Both lengths vary evenly by up to this share, either way."""

    random_prefix_len: Integer = Field(default=0, ge=0, le=1 << 24)
    """Further random tokens that every random or text prompt begins with."""

    seed: Integer = Field(default=0, ge=0)
    """Fixes the prompts and their arrival times."""

    @model_validator(mode="after")
    def _path_goes_with_sharegpt(self) -> "Dataset":
        if (self.name == "sharegpt") != (self.dataset_path is not None):
            raise ValueError("--dataset-path and --dataset-name sharegpt go together")
        return self

    @property
    def name(self) -> str:
        return self.dataset_name or ("sharegpt" if self.dataset_path else "random")


class Traffic(Settings):
    """When to ask."""

    request_rate: float = Field(default=math.inf, gt=0, allow_inf_nan=True)
    """Mean arrivals each second; inf sends all at once."""

    burstiness: float = Field(default=1.0, gt=0, allow_inf_nan=True)
    """1 gives Poisson arrivals, less is burstier, and inf is evenly spaced."""

    max_concurrency: Integer | None = Field(default=None, ge=1)
    """The most requests open at once. Default: no limit."""


class Sampling(Settings):
    """What each request holds beside its prompt."""

    ignore_eos: bool = False
    """Ask the server to go on to the full output length."""

    temperature: Real | None = Field(default=None, ge=0)
    """0 is greedy. Default: the server's."""

    top_p: Real | None = Field(default=None, ge=0, le=1)
    """Default: the server's."""

    top_k: Integer | None = Field(default=None, ge=-1, le=2**31 - 1)
    """Default: the server's."""

    hyperparameter_path: Path | None = None
    """A YAML map of further request fields. Flags win."""


class Reporting(Settings):
    """What to print and save."""

    percentile_metrics: Annotated[tuple[Metric, ...], BeforeValidator(_split)] = _USUAL_METRICS
    """Which of ttft, tpot, itl and e2el to print. Default: ttft,tpot,itl."""

    metric_percentiles: Annotated[tuple[Percentile, ...], BeforeValidator(_split)] = (99.0,)
    """Such as 50,90,99. Default: 99."""

    goodput: Annotated[
        dict[Literal["ttft", "tpot", "e2el"], Annotated[float, Field(ge=0)]],
        BeforeValidator(_pairs),
    ] = Field(default_factory=dict)
    """Also count the requests within these limits on ttft, tpot or e2el."""

    save_result: bool = False
    """Save the results as JSON. The three flags below imply it."""

    save_detailed: bool = False
    """Save each request's lengths, times, text and error too."""

    result_dir: Path | None = None
    """Default: the current folder."""

    result_filename: str | None = None
    """Default: made from the backend, rate, model and time."""

    @property
    def saves(self) -> bool:
        return any((self.save_result, self.save_detailed, self.result_dir, self.result_filename))
