"""Runs `bench serve`: from settings to requests, and from their outcomes to a report."""

import math
import os
import re
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import yaml

from fastdeploy_rocm.entrypoints.client import Client, request_body, route

from .datasets import draw_samples
from .serve_report import Report
from .serve_settings import Dataset, Reporting, Sampling, Target, Traffic
from .traffic import send_all


async def measure_server(
    target: Target, dataset: Dataset, traffic: Traffic, sampling: Sampling, reporting: Reporting
) -> tuple[Report, Path | None]:
    """The report, and the file to save it in, if any."""
    is_chat, fields = _is_chat(target, dataset), _request_fields(sampling)
    endpoint = target.endpoint or "/v1" + route(is_chat)
    async with aclosing(Client(target.api_key)) as client:
        model = target.model or await client.first_model(target.root_url + "/v1")
        # Encoded beforehand, so that the server has the cores while it is timed.
        bodies = [
            request_body(
                model,
                [{"role": "user", "content": sample.prompt}] if is_chat else sample.prompt,
                is_chat,
                {"max_tokens": sample.output_len} | fields,
            )
            for sample in draw_samples(dataset, model, as_text=is_chat)
        ]
        setup = {
            "date": f"{datetime.now():%Y%m%d-%H%M%S}",
            "backend": "openai-chat" if is_chat else "openai",
            "endpoint": endpoint,
            "model_id": model,
            **dataset.model_dump(mode="json"),
            "dataset_name": dataset.name,
            # JSON has no infinity.
            **{name: "inf" if value == math.inf else value for name, value in traffic},
            "request_fields": fields,
        }
        path = _result_path(reporting, setup) if reporting.saves else None
        url = target.root_url + endpoint
        outcomes, duration = await send_all(client, url, bodies, traffic, dataset.seed)
    return Report(setup, outcomes, duration, reporting), path


def _is_chat(target: Target, dataset: Dataset) -> bool:
    if target.backend:
        return target.backend == "openai-chat"
    if target.endpoint:
        return target.endpoint.rstrip("/").endswith(route(is_chat=True))
    # FastDeploy defaults to ShareGPT through chat, and vLLM to random prompts through completions.
    return dataset.name == "sharegpt"


def _request_fields(sampling: Sampling) -> dict[str, Any]:
    flags = sampling.model_dump(exclude={"hyperparameter_path"}, exclude_unset=True)
    if not (path := sampling.hyperparameter_path):
        return flags
    try:
        content = msgspec.json.encode(yaml.safe_load(path.read_bytes()) or {})
        return msgspec.json.decode(content, type=dict[str, Any]) | flags
    except (yaml.YAMLError, msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a YAML map of request fields: {error}") from None


def _result_path(reporting: Reporting, setup: dict[str, Any]) -> Path:
    """Checked before the run, whose results would otherwise be lost."""
    model = re.sub(r"[^\w.-]", "_", Path(setup["model_id"]).name)[:100]
    name = f"{setup['backend']}-{setup['request_rate']}qps-{model}-{setup['date']}.json"
    folder = reporting.result_dir or Path()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (reporting.result_filename or name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"the results cannot be written to {path}")
    return path
