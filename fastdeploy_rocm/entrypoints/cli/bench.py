"""`fastdeploy bench latency`, `bench throughput` and `bench serve`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import fastdeploy_rocm
from fastdeploy_rocm.entrypoints.bench.serve_settings import (
    Dataset,
    Reporting,
    Sampling,
    Target,
    Traffic,
)
from fastdeploy_rocm.entrypoints.bench.workloads import Latency, Throughput

from .flags import add_engine_flags, add_flags, engine_settings, given
from .terminal import report, show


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

    summary = "Time a running OpenAI-compatible server."
    parser = kinds.add_parser("serve", help=summary, description=summary)
    parser.set_defaults(run=_run_serve)
    for settings in (Target, Dataset, Traffic, Sampling):
        add_flags(parser, settings.__name__.lower(), settings)
    parser.add_argument(
        "--goodput",
        nargs="+",
        default=argparse.SUPPRESS,
        metavar="NAME:MS",
        help=Reporting.model_fields["goodput"].description,
    )
    single_valued = [name for name in Reporting.model_fields if name != "goodput"]
    add_flags(parser, "results", Reporting, single_valued)


def _run(arguments: argparse.Namespace) -> int:
    workload = arguments.workload(**given(arguments, arguments.workload))
    # A repeated prompt must be computed again, or the benchmark would time the cache.
    settings = engine_settings(arguments)
    settings.setdefault("enable_prefix_caching", False)
    path = arguments.output_json
    if path and not path.parent.is_dir():
        raise ValueError(f"--output-json: there is no folder {path.parent}")
    llm = fastdeploy_rocm.LLM(**settings)

    from fastdeploy_rocm.entrypoints.bench.run import run_benchmark

    result = run_benchmark(llm, workload)
    print(result)
    if path:
        path.write_text(json.dumps(result.as_json(), indent=2) + "\n")
    return 0


def _run_serve(arguments: argparse.Namespace) -> int:
    # The HTTP libraries would slow every other command's start.
    import uvloop

    from fastdeploy_rocm.entrypoints.bench.serve import measure_server

    result, path = uvloop.run(
        measure_server(
            Target(**given(arguments, Target)),
            Dataset(**given(arguments, Dataset)),
            Traffic(**given(arguments, Traffic)),
            Sampling(**given(arguments, Sampling)),
            Reporting(**given(arguments, Reporting)),
        )
    )
    if result.completed:
        show(f"{result}\n")
    if errors := result.errors:
        count = f"{len(errors)} of {len(result.outcomes)} requests failed"
        report(ConnectionError(f"{count}; the first: {errors[0]}"))
    if path:
        path.write_text(json.dumps(result.as_json(), indent=2) + "\n")
        show(f"Saved in {path}\n")
    return 0 if result.completed else 1
