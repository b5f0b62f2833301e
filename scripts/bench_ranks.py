"""Compares layouts on the same cores, taking turns, so that a drifting machine treats all alike.

python scripts/bench_ranks.py '{}' '{"data_parallel_size": 2, "enable_expert_parallel": true}'

Each argument holds keywords of LLM. Ratios are to the first, and are the median over the rounds.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from itertools import pairwise

import psutil

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.engine.ranks.core import RankCore
from fastdeploy_rocm.entrypoints.bench.timing import time_round
from fastdeploy_rocm.entrypoints.bench.workloads import text_prompts


def describe(llm: LLM) -> str:
    pids = llm.core.job.pids if isinstance(llm.core, RankCore) else [None]
    resident = ", ".join(f"{psutil.Process(pid).memory_info().rss / 1e9:.2f}" for pid in pids)
    weights = f"{llm.core.facts.weight_bytes / 1e9:.2f} GB of weights on the first rank"
    facts = [weights, f"resident GB {resident}", *map(str, filter(None, [llm.eplb_stats]))]
    return "; ".join(facts)


def busy_shares(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> str:
    """Of the decode steps."""
    marks = [
        replace(llm.core.roles)
        for output in llm.generate(prompts, params, stream=True)
        if output.prompt_index == len(prompts) - 1
    ]
    steps, attention, ffn = (
        getattr(marks[-1], n) - getattr(marks[0], n) for n in ("steps", "attention", "ffn")
    )
    return (
        f"in decode attention is {attention / steps:.0%} busy and FFN {ffn / steps:.0%}: a step "
        f"takes {steps / max(attention, ffn):.2f} times the busier role's own time"
    )


def longest_moving_step(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> str:
    """Decode steps while every layer moves to a plan for a very different load."""
    balancer = llm.core.balancer
    assert balancer
    marks = []
    for output in llm.generate(prompts, params, stream=True):
        if output.prompt_index == len(prompts) - 1:
            marks.append((time.perf_counter(), balancer.is_busy))
            if len(marks) == 20:
                load = balancer.window.total()
                balancer.begin_round(load[:, ::-1] ** 3)
    steps = [(end - start, moving) for (start, moving), (end, _) in pairwise(marks)]
    usual = statistics.median(seconds for seconds, moving in steps if not moving)
    during = [seconds / usual for seconds, moving in steps if moving]
    return (
        f"{len(during)} steps of a move took {statistics.median(during):.2f} times the usual "
        f"{1000 * usual:.1f} ms, and at most {max(during):.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("layouts", nargs="+", type=json.loads)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--warm-up", type=int, default=1, help="Rounds that are not counted.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--repeat", metavar="TEXT", help="Fill the prompts with this: a skewed load."
    )
    parser.add_argument("--move", action="store_true", help="Then time the steps of a rebalance.")
    arguments = parser.parse_args()

    length = max(512, arguments.input_len + arguments.output_len)
    common = {
        "enable_prefix_caching": False,
        "max_model_len": length,
        "max_num_seqs": arguments.prompts,
    }
    llms = [LLM(arguments.model, **common | layout) for layout in arguments.layouts]
    tokenizer, size = llms[0].tokenizer, arguments.input_len
    prompts = text_prompts(tokenizer, arguments.prompts, size)
    if arguments.repeat and tokenizer:
        prompts = [(tokenizer.encode(arguments.repeat, False) * size)[:size]] * len(prompts)
    params = SamplingParams(temperature=0, max_tokens=arguments.output_len, ignore_eos=True)
    rounds = [
        [time_round(llm, prompts, params) for llm in llms]
        for _ in range(arguments.warm_up + arguments.rounds)
    ][arguments.warm_up :]
    for index, (llm, layout) in enumerate(zip(llms, arguments.layouts, strict=True)):
        print(json.dumps(layout), describe(llm), sep="\n  ")
        for phase in rounds[0][0]:
            rate = statistics.median(each[index][phase].rate for each in rounds)
            ratio = statistics.median(
                each[index][phase].rate / each[0][phase].rate for each in rounds
            )
            print(f"  {phase:8}{rate:8.1f} tokens/s{ratio:8.1%}")
        if llm.config.afd_config:
            print(" ", busy_shares(llm, prompts, params))
        if arguments.move and llm.eplb_stats:
            print(" ", longest_moving_step(llm, prompts, params.revalidated(max_tokens=200)))
