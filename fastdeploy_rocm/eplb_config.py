"""The settings of expert load balancing, under vLLM's and FastDeploy's names."""

from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, model_validator

from fastdeploy_rocm.validation import Integer, NameOrPath, Real, Settings, refuse_unknown

Redundant = Annotated[Integer, Field(ge=0, le=512)]
Steps = Annotated[Integer, Field(ge=1, le=1 << 30)]

FLAGS = {
    "num_redundant_experts": "num_redundant_experts",
    "eplb_window_size": "window_size",
    "eplb_step_interval": "step_interval",
    "eplb_log_balancedness": "log_balancedness",
    "eplb_load_file": "load_file",
}
"""The engine's settings that are also keys here."""

_FASTDEPLOY_NAMES = {
    "redundant_experts_num": "num_redundant_experts",
    "redundant_expert_api_user": "api_user",
    "redundant_expert_api_password": "api_password",
    "redundant_expert_dump_workload_interval": "save_interval",
}
# They choose among the peers' mechanisms, where there is only one here.
NO_JOB = (
    "enable_eplb",
    "use_async",
    "policy",
    "communicator",
    "initial_placement",
    "redundant_expert_eplb_strategy",
    "redundant_expert_ip_shm_size",
    "redundant_expert_async_load_model_shmem_size_gb",
    "redundant_expert_enable_schedule_cordon",
    "model_use_safetensors",
    "model_use_offline_quant",
    "moe_quant_type",
)


def own_keys(given: dict[str, Any]) -> dict[str, Any]:
    """An `eplb_config` object in the names of `EplbConfig`."""
    folder = "redundant_expert_meta_dir"
    refuse_unknown(
        map(str, given), [*EplbConfig.model_fields, *_FASTDEPLOY_NAMES, *NO_JOB, folder], "key"
    )
    keys: dict[str, Any] = {}
    for name, value in given.items():
        if name == folder:
            name, value = "load_file", value and f"{value}/expert-load.json"
        name = _FASTDEPLOY_NAMES.get(name, name)
        if name not in NO_JOB and keys.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, under two names")
    # Checked here, because pydantic's own message would quote it.
    if not isinstance(keys.get("api_password", ""), str | SecretStr):
        raise ValueError("the password must be text; in YAML, put it in quotes")
    return keys


class EplbConfig(Settings):
    num_redundant_experts: Redundant | None = None
    window_size: Steps = 1000
    step_interval: Steps = 3000
    log_balancedness: bool = False
    log_balancedness_interval: Steps = 1
    rebalance: bool = True  # by itself, and not only when asked to
    replica_choice: Literal["auto", "solve", "split"] = "auto"
    load_file: NameOrPath | None = None
    save_interval: Real = Field(default=10, gt=0)
    transfer_timeout: Real = Field(default=60, gt=0)
    # The front end alone sees these.
    api_user: str = Field(default="", exclude=True, repr=False)
    api_password: SecretStr = Field(default=SecretStr(""), exclude=True, repr=False)

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> "EplbConfig":
        if bool(self.api_user) != bool(self.api_password.get_secret_value()):
            raise ValueError("the admin routes need both a user and a password")
        return self
