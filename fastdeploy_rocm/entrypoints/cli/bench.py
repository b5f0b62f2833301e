"""`fastdeploy bench latency` and `fastdeploy bench throughput`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import fastdeploy_rocm
from fastdeploy_rocm.entrypoints.bench.workloads import Latency, Throughput

from .flags import add_engine_flags, add_flags, engine_settings, given


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "Measure speed, beside this machine's limits."
    kinds = add_parser("bench", help=summary, description=summary).add_subparsers(required=True)
    for name, workload in (("latency", Latency), ("throughput", Throughput)):
        parser = kinds.add_parser(name, help=workload.__doc__, description=workload.__doc__)
        parser.set_defaults(run=_run, workload=workload)
        parser.add_argument(
            "--output-json", type=Path, metavar="FILE", help="Also save the results."
        )
        add_flags(parser, "workload", workload)
        add_engine_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    workload = arguments.workload(**given(arguments, arguments.workload))
    # A repeated prompt must be computed again, or the benchmark would time the cache.
    settings = engine_settings(arguments)
    settings.setdefault("enable_prefix_caching", False)
    path = arguments.output_json
    if path and not path.parent.is_dir():
        raise ValueError(f"--output-json: there is no folder {path.parent}")
    llm = fastdeploy_rocm.LLM(**settings)

    from fastdeploy_rocm.entrypoints.bench.run import run_benchmark  # imports Paddle

    result = run_benchmark(llm, workload)
    print(result)
    if path:
        path.write_text(json.dumps(result.as_json(), indent=2) + "\n")
    return 0
