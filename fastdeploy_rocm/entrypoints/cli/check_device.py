"""`fastdeploy check-device`: verifies and times every op on the GPU."""

import argparse
from collections.abc import Callable

from fastdeploy_rocm.host import require_room_for_paddle

MODELS = ("deepseek-v3", "llama-3-8b")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "Check every op on the GPU against the CPU, and time it."
    parser = add_parser("check-device", help=summary, description=summary)
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=str.lower,
        choices=(*MODELS, "small"),
        default=MODELS,
        help="Whose sizes to use. Default: both models'. 'small' takes seconds.",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    require_room_for_paddle()
    from fastdeploy_rocm.model_executor.ops import find_gpu
    from fastdeploy_rocm.model_executor.ops.check.report import check_device

    gpu = find_gpu()
    advice = "" if set(arguments.shapes) == {"small"} else "; try --shapes small"
    with gpu.explaining_shortage("these shapes", advice):
        wrong = check_device(gpu, arguments.shapes)
    if wrong:
        raise ValueError(f"{wrong} of the GPU's results disagree with the CPU's")
    print("\nEvery op agrees with the CPU.")
    return 0
