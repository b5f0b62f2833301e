"""Times the three reference cases here and in builds of llama.cpp or its forks, taking turns.

    python scripts/compare_peers.py --gguf granite-bf16.gguf \\
        --peer llama.cpp=llama.cpp/build/bin --peer ik_llama.cpp=ik_llama.cpp/build/bin

A peer's folder holds llama-bench and llama-batched-bench, and the GGUF file is the same model in
bf16, or with --quantization in Q8_0 for wint8 and Q4_0 for wint4. A peer runs with and without
flash attention, repacks its weights if it can, and is credited with its best round. It picks its
own tokens, which wake fewer experts than text does.
"""

import argparse
import json
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.entrypoints.bench.limits import Machine
from fastdeploy_rocm.entrypoints.bench.timing import Phase, time_round
from fastdeploy_rocm.entrypoints.bench.workloads import text_prompts
from fastdeploy_rocm.model_executor import ops

# Sequences, prompt tokens, new tokens, and the phase that is timed.
CASES = {
    "prefill": (1, 512, 1, "prefill"),
    "decode 1": (1, 64, 64, "decode"),
    "decode 16": (16, 64, 64, "decode"),
}


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path

    @classmethod
    def parse(cls, text: str) -> "Peer":
        name, _, folder = text.partition("=")
        if not (Path(folder) / "llama-bench").is_file():
            raise argparse.ArgumentTypeError(
                f"expected NAME=FOLDER, with llama-bench in it: {text}"
            )
        return cls(name, Path(folder).resolve())

    def _run(self, program: str, *words: object, check: bool = True) -> str:
        command = [str(word) for word in (self.folder / program, *words)]
        with TemporaryDirectory() as folder:  # a peer may leave a log where it runs
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if check and result.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        return result.stdout + result.stderr  # forks differ in where they print

    def rate(self, case: str, gguf: Path, threads: int, flash: bool) -> float:
        sequences, prompt, new, phase = CASES[case]
        words: list[object] = ["-m", gguf.resolve(), "-t", threads]
        repacks = "-rtr" in self._run("llama-bench", "--help", check=False)
        if sequences == 1:
            words += ["-p", prompt, "-n", 0] if phase == "prefill" else ["-p", 0, "-n", new]
            words += ["-fa", int(flash), "-r", 2, "-o", "json", *["-rtr", 1] * repacks]
            output = self._run("llama-bench", *words)
            results, _ = json.JSONDecoder().raw_decode(output, output.index("[\n"))
            return max(results[0]["samples_ts"])
        words += ["-c", 4096, "-npp", prompt, "-ntg", new, "-npl", sequences]
        words += ["-fa", "on" if flash else "off", *["-rtr"] * repacks]
        table = self._run("llama-batched-bench", *words)
        header, *_, row = (line.split("|") for line in table.splitlines() if line.startswith("|"))
        return float(row[[cell.strip() for cell in header].index("S_TG t/s")])


def own_phase(llm: LLM, case: str) -> Phase:
    sequences, prompt, new, phase = CASES[case]
    params = SamplingParams(max_tokens=new, ignore_eos=True, temperature=0)
    return time_round(llm, text_prompts(llm.tokenizer, sequences, prompt), params)[phase]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantization", choices=["wint8", "wint4"])
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument(
        "--peer", type=Peer.parse, action="append", required=True, metavar="NAME=FOLDER"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    llm = LLM(
        arguments.model,
        device="cpu",
        quantization=arguments.quantization,
        enable_prefix_caching=False,
    )
    machine = Machine(llm.core)
    rates: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    best: dict[str, Phase] = {}
    for _ in range(arguments.rounds):
        for case in CASES:
            for flash in (False, True):
                machine.measure()
                phase = own_phase(llm, case)
                if case not in best or phase.rate > best[case].rate:
                    best[case] = phase
                for peer in arguments.peer:
                    rate = peer.rate(case, arguments.gguf, ops.num_threads(), flash)
                    rates[peer.name][case] = max(rates[peer.name][case], rate)

    own = [best[case].rate for case in CASES]
    limits = [best[case].limit(machine) for case in CASES]
    fastest = [max(peer[case] for peer in rates.values()) for case in CASES]
    rows = {
        "tokens/s": list(CASES),
        "limit": [f"{limit:.1f}" for limit in limits],
        "fastdeploy_rocm": [f"{rate:.1f}" for rate in own],
        **{name: [f"{peer[case]:.1f}" for case in CASES] for name, peer in rates.items()},
        "share of limit": [f"{a / b:.0%}" for a, b in zip(own, limits, strict=True)],
        "over best peer": [f"{a / b:.2f}x" for a, b in zip(own, fastest, strict=True)],
    }
    print(machine)
    for name, cells in rows.items():
        print(f"{name:18}" + "".join(f"{cell:>11}" for cell in cells))


if __name__ == "__main__":
    main()
