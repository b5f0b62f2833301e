"""`fastdeploy eplb simulate` and `eplb report`."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fastdeploy_rocm.host import require_room_for_paddle
from fastdeploy_rocm.validation import Integer, Settings

from .flags import add_flags, given
from .terminal import show

_Count = Annotated[Integer, Field(ge=1)]
TRACE_RANKS = 8


class Layout(Settings):
    ep_size: Annotated[_Count, Field(le=1024)] | None = None
    """The ranks that share the experts. Default: a load file's, or 8."""

    num_redundant_experts: Annotated[Integer, Field(ge=0, le=512)] | None = None
    """Extra copies in each layer. Default: a load file's, or the fewest that divide evenly."""

    num_experts: _Count | None = None
    """Of a trace's model. Default: one more than the largest id."""

    def slots(self, experts: int, ranks: int) -> int:
        redundant = self.num_redundant_experts
        return experts + (-experts % ranks if redundant is None else redundant)


class Replay(Settings):
    plan_for: Literal["prefill", "decode"] = "prefill"
    """What the placement evens out: picks (prefill), or the experts that a step wakes (decode)."""

    prefill_tokens: _Count = 2048
    """In a prefill step."""

    decode_tokens: _Count = 16
    """In a decode step."""


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "See how evenly experts load the ranks, and what redundant experts would gain."
    kinds = add_parser("eplb", help=summary, description=summary).add_subparsers(required=True)

    summary = "Plan from the first half of a routing trace, and replay the second."
    parser = kinds.add_parser("simulate", help=summary, description=summary)
    parser.set_defaults(run=_simulate)
    parser.add_argument("trace", type=Path, help="An .npz file with topk_ids [layers, tokens, K].")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_flags(parser, "layout", Layout)
    add_flags(parser, "replay", Replay)

    summary = "Draw expert load, and the ranks' load before and after a plan, as one HTML page."
    parser = kinds.add_parser("report", help=summary, description=summary)
    parser.set_defaults(run=_report)
    parser.add_argument("source", type=Path, help="A load file, or a routing trace named *.npz.")
    parser.add_argument(
        "-o", "--output", type=Path, default="report.html", help="Default: report.html."
    )
    add_flags(parser, "layout", Layout)


def _simulate(arguments: argparse.Namespace) -> int:
    # NumPy would slow every other command's start.
    from fastdeploy_rocm.eplb import check_layout, rebalance_experts
    from fastdeploy_rocm.eplb.trace import read_trace

    layout, settings = Layout(**given(arguments, Layout)), Replay(**given(arguments, Replay))
    trace = read_trace(arguments.trace, layout.num_experts)
    experts, ranks = trace.experts, layout.ep_size or TRACE_RANKS
    slots = layout.slots(experts, ranks)
    check_layout(experts, slots, ranks)
    require_room_for_paddle()
    from fastdeploy_rocm.eplb.simulate import replay, split_trace, unbalanced

    load, steps = split_trace(trace, settings.prefill_tokens, settings.decode_tokens)
    picks = steps.decode[0, 0].size if settings.plan_for == "decode" else None
    table = rebalance_experts(load, slots, 1, 1, ranks, decode_picks=picks)[0]
    planned, plain = replay(steps, table, experts, ranks), unbalanced(steps, experts, ranks)
    prefill, decode = steps.prefill.shape, steps.decode.shape
    if arguments.json:
        result = asdict(planned) | {f"unbalanced_{k}": v for k, v in asdict(plain).items()}
        result |= {"num_experts": experts, "num_redundant_experts": slots - experts}
        result |= {"ep_size": ranks, "prefill_steps": prefill[0], "prefill_tokens": prefill[2]}
        print(json.dumps(result | {"decode_steps": decode[0], "decode_tokens": decode[2]}))
        return 0
    print(
        f"{len(load)} layers of {experts} experts and {slots - experts} redundant; {ranks} ranks\n"
        f"Steps: {prefill[0]} of {prefill[2]} tokens in prefill, "
        f"{decode[0]} of {decode[2]} in decode\n\n{'':38}No balancing  Balanced\n"
        f"{'Prefill balancedness (1 is perfect)':38}"
        f"{plain.prefill_balancedness:12.3f}{planned.prefill_balancedness:10.3f}\n"
        f"{'Decode, experts on the busiest rank':38}"
        f"{plain.decode_max_experts:12.2f}{planned.decode_max_experts:10.2f}"
    )
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from fastdeploy_rocm.eplb import rebalance_experts
    from fastdeploy_rocm.eplb.load_file import LoadFile
    from fastdeploy_rocm.eplb.placement import rank_loads, sum_by_rank
    from fastdeploy_rocm.eplb.report import Side, render
    from fastdeploy_rocm.eplb.trace import read_trace

    layout, source, output = Layout(**given(arguments, Layout)), arguments.source, arguments.output
    if output.exists() and output.samefile(source):
        raise ValueError(f"the report would overwrite {source}")
    if source.suffix.lower() == ".npz":
        load = read_trace(source, layout.num_experts).load()
        title, layers, ranks = source.name, list(range(len(load))), layout.ep_size or TRACE_RANKS
        old = None
    else:
        saved = LoadFile.read(source)
        title, layers, load = saved.model, saved.moe_layers, saved.load
        ranks = layout.ep_size or saved.ranks
        old = saved.slot_to_expert if ranks == saved.ranks else None
    experts = load.shape[1]
    if layout.num_experts not in (None, experts):
        raise ValueError(f"{source} has {experts} experts, not {layout.num_experts}")

    slots = layout.slots(experts, ranks)
    if old is None:
        before = Side(f"{ranks} ranks; experts in order, without copies", sum_by_rank(load, ranks))
    else:
        caption = f"{ranks} ranks, {old.shape[1] - experts} redundant experts; as saved"
        before = Side(caption, rank_loads(load, old, ranks))
        slots = old.shape[1] if layout.num_redundant_experts is None else slots
    current = old if old is not None and old.shape[1] == slots else None
    table = rebalance_experts(load, slots, 1, 1, ranks, current)[0]
    change = "planned afresh" if current is None else f"{(table != old).mean():.0%} of slots move"
    caption = f"{ranks} ranks, {slots - experts} redundant experts; {change}"
    page = render(title, layers, load, before, Side(caption, rank_loads(load, table, ranks)))
    output.write_text(page, "utf-8", "replace")
    show(f"Saved in {output}\n")
    return 0
