"""The server's own settings, beside the engine's."""

from typing import Annotated, Any

from pydantic import Field, SecretStr, field_validator

from fastdeploy_rocm.engine.sampling_params import MAX_LOGPROBS, MAX_SEED
from fastdeploy_rocm.validation import Integer, Real, Settings

from .parsers import REASONING_FORMATS, TOOL_FORMATS

Port = Annotated[Integer, Field(ge=0, le=65535)]


class ReplyConfig(Settings):
    """What shapes a reply, in the server and in run-batch."""

    served_model_name: Annotated[str, Field(min_length=1)] | None = None
    """The name that clients see, and must then ask for. Default: the model's."""

    tool_call_parser: str = "auto"
    """The format of tool calls: granite, hermes, deepseek-v3..., none, or auto by the template."""

    reasoning_parser: str = "auto"
    """The format of reasoning: qwen3, deepseek-r1..., none, or auto by the template."""

    max_logprobs: Integer = Field(default=MAX_LOGPROBS, ge=0, le=MAX_LOGPROBS)
    """The most alternatives that a request may ask for at each token."""

    seed: Integer | None = Field(default=None, ge=0, le=MAX_SEED)
    """Seeds the seeds of requests that give none. Default: random."""

    trust_request_chat_template: bool = False
    """Let requests bring a chat template, which is a program that the server then runs."""

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _is_known(cls, name: str, info: Any) -> str:
        formats = TOOL_FORMATS if info.field_name == "tool_call_parser" else REASONING_FORMATS
        name, known = name.strip().lower().replace("_", "-"), ["auto", "none", *formats]
        if name not in known:
            raise ValueError(f"{name!r} is not one of {', '.join(known)}")
        return name


class ServerConfig(ReplyConfig):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. With any but loopback, set an API key."""

    port: Port = 8000
    """0 takes a free one."""

    metrics_port: Port | None = None
    """Another port on the same address, for /metrics and /health alone."""

    api_key: list[SecretStr] = Field(default_factory=list)
    """A key that requests must bear; may be repeated. Default: FD_API_KEY, or VLLM_API_KEY."""

    max_concurrency: Integer = Field(default=512, ge=1)
    """With this many completions running or queued, further requests get 429."""

    max_waiting_time: Real = Field(default=-1, ge=-1)
    """Seconds in the queue after which a request gets 429; -1 is no limit."""

    max_body_bytes: Integer = Field(default=8 << 20, ge=1)
    """Larger requests get 413."""

    timeout_graceful_shutdown: Real = Field(default=30, ge=0)
    """Seconds that open requests have to finish after SIGTERM or Ctrl-C."""

    @field_validator("api_key", mode="before")
    @classmethod
    def _are_usable(cls, keys: object) -> list[SecretStr]:
        """Checked here, because pydantic's own messages would quote the key."""
        usable = []
        for key in keys if isinstance(keys, list) else [keys]:
            text = key.get_secret_value() if isinstance(key, SecretStr) else key
            if not isinstance(text, str) or not text.strip():
                raise ValueError("a key must be text, and not empty; in YAML, put it in quotes")
            usable.append(SecretStr(text.strip()))
        return usable
