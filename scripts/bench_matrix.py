"""Times many models, shapes, formats and interfaces, and prints shares of limits, worst first.

    python scripts/bench_matrix.py
    python scripts/bench_matrix.py --only 'dense|wint4' \\
        --peer ik_llama.cpp=ik_llama.cpp/build/bin --gguf dense=smollm2-bf16.gguf

A cell is the best of its rounds, against the best rates that the machine showed between them. Peers
run each setup that has a GGUF file, and sample nothing.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from compare_http import FASTDEPLOY, INPUT, OUTPUT, over_http, served
from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.entrypoints.bench.limits import Machine
from fastdeploy_rocm.entrypoints.bench.run import prompts_for
from fastdeploy_rocm.entrypoints.bench.timing import Round, time_round
from fastdeploy_rocm.model_executor import ops
from matrix_cases import MOE, SETUPS, Case, Setup
from peers import Peer

# A case runs again while it has had fewer rounds, and less time, than this.
ROUNDS, SECONDS = 4, 4
INTERFACES = "interfaces"


@dataclass(frozen=True)
class Cell:
    setup: str
    case: str
    rate: float
    limit: float
    peer: float = 0

    @property
    def share(self) -> float:
        return self.rate / self.limit

    def __str__(self) -> str:
        line = f"{self.setup:16}{self.case:32}{self.rate:10.2f}{self.limit:10.2f}{self.share:7.0%}"
        return line + (f"{self.peer:10.1f}{self.rate / self.peer:7.2f}x" if self.peer else "")


def time_case(llm: LLM, case: Case) -> tuple[list[Round], Machine]:
    prompts = prompts_for(llm, case.sequences, case.prompt)
    sampling: dict[str, Any] = {"temperature": 0, "seed": 0, "ignore_eos": True} | case.sampling
    params, machine = SamplingParams(max_tokens=case.new, **sampling), Machine(llm.core)
    rounds: list[Round] = []
    machine.measure()
    while len(rounds) < ROUNDS and sum(each["total"].seconds for each in rounds) < SECONDS:
        rounds.append(time_round(llm, prompts, params))
        machine.measure()
    return rounds, machine


def load(setup: Setup, folder: Path) -> LLM:
    ops.set_isa(setup.isa or ops.supported_isas()[0])
    settings: dict[str, Any] = {
        "device": "cpu",
        "enable_prefix_caching": False,
        "max_num_seqs": 256,
    }
    if isinstance(setup.model, str):
        return LLM(setup.model, **settings | setup.settings)
    (folder / "config.json").write_text(json.dumps(setup.model))
    return LLM(str(folder), load_format="dummy", **settings | setup.settings)


def cells_of(setup: Setup, peers: list[Peer], gguf: Path | None) -> Iterator[Cell]:
    with TemporaryDirectory() as folder, load(setup, Path(folder)) as llm:
        for case in setup.cases:
            rounds, machine = time_case(llm, case)
            sizes = case.sequences, case.prompt, case.new, len(rounds)
            theirs = [peer.batch(gguf, ops.num_threads(), True, *sizes) for peer in peers if gguf]
            for name in case.phases:
                phase = max((each[name] for each in rounds), key=lambda phase: phase.rate)
                best_peer = max((each.get(name, 0) for each in theirs), default=0)
                yield Cell(setup.name, case.name(name), phase.rate, phase.limit(machine), best_peer)


def seconds_to_output(*command: str) -> tuple[float, float]:
    """From the start of a command to its first byte, and to its last."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        pipe = process.stdout
        assert pipe
        times = [time.perf_counter() - start for _ in iter(lambda: pipe.read(4096), b"")]
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return times[0], times[-1]


def interface_cells() -> Iterator[Cell]:
    """The command and the server, against the limits of the same work in this process."""
    ops.set_isa(ops.supported_isas()[0])
    with LLM(MOE, device="cpu", enable_prefix_caching=False) as llm:
        rounds, machine = time_case(llm, Case(1, 16, OUTPUT))
        flags = f"complete --model {MOE} --device cpu --temperature 0 --max-tokens {OUTPUT + 1} -q"
        runs = [seconds_to_output(FASTDEPLOY, *flags.split(), "1, 2, 3, 4,") for _ in range(2)]
        rate = OUTPUT / min(last - first for first, last in runs)
        yield Cell("moe CLI", "decode 1", rate, rounds[0]["decode"].limit(machine))

        # No start can beat importing Paddle, and then reading and writing the weights once.
        least = seconds_to_output(sys.executable, "-c", "import paddle; print(flush=True)")[0]
        least += 2 * llm.core.facts.weight_bytes / machine.bandwidth
        yield Cell("moe CLI", "starts a second", 1 / min(runs)[0], 1 / least)

        with served(MOE) as (url, _):
            for streams in (1, 16):
                rounds, machine = time_case(llm, Case(streams, INPUT, OUTPUT))
                total = rounds[0]["total"]
                limit = total.limit(machine) * streams * OUTPUT / total.tokens
                rate = max(over_http(url, streams)["output_throughput"] for _ in rounds)
                yield Cell("moe HTTP", f"output {streams} x {INPUT}", rate, limit)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--only", type=re.compile, default="", help=f"Of the setups' names, or '{INTERFACES}'."
    )
    parser.add_argument("--cases", type=re.compile, default="", help="Of 'SETUP CASE', as printed.")
    parser.add_argument(
        "--peer", type=Peer.parse, action="append", default=[], metavar="NAME=FOLDER"
    )
    parser.add_argument("--gguf", action="append", default=[], metavar="SETUP=FILE")
    arguments = parser.parse_args()
    files = {name: Path(file) for name, _, file in (each.partition("=") for each in arguments.gguf)}
    if unknown := files.keys() - {setup.name for setup in SETUPS}:
        parser.error(f"--gguf: no setup is called {min(unknown)!r}")

    parts = {}
    for setup in SETUPS:
        cases = [
            case
            for case in setup.cases
            if any(
                arguments.cases.search(f"{setup.name} {case.name(name)}") for name in case.phases
            )
        ]
        if cases:
            parts[setup.name] = cells_of(
                replace(setup, cases=cases), arguments.peer, files.get(setup.name)
            )
    parts[INTERFACES] = interface_cells()
    cells = []
    for name in filter(arguments.only.search, parts):
        for cell in parts[name]:
            print(cell, file=sys.stderr, flush=True)
            cells.append(cell)
    peer = f"{'peer':>10}{'ratio':>8}" if arguments.peer else ""
    print(f"{'':48}{'tokens/s':>10}{'limit':>10}{'share':>7}{peer}")
    print(*sorted(cells, key=lambda cell: cell.share), sep="\n")


if __name__ == "__main__":
    main()
