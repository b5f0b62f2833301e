"""Times the three reference cases here and in builds of llama.cpp or its forks, taking turns.

    python scripts/compare_peers.py --gguf granite-bf16.gguf \\
        --peer llama.cpp=llama.cpp/build/bin --peer ik_llama.cpp=ik_llama.cpp/build/bin

A peer's folder holds llama-bench and llama-batched-bench, and the GGUF file is the same model in
bf16, or with --quantization in Q8_0 for wint8 and Q4_0 for wint4. A peer runs with and without
flash attention, repacks its weights if it can, and is credited with its best round. It picks its
own tokens, which wake fewer experts than text does.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.entrypoints.bench.limits import Machine
from fastdeploy_rocm.entrypoints.bench.timing import Phase, time_round
from fastdeploy_rocm.entrypoints.bench.workloads import text_prompts
from fastdeploy_rocm.model_executor import ops
from peers import Peer

# Sequences, prompt tokens, new tokens, and the phase that is timed.
CASES = {
    "prefill": (1, 512, 1, "prefill"),
    "decode 1": (1, 64, 64, "decode"),
    "decode 16": (16, 64, 64, "decode"),
}


def peer_rate(peer: Peer, case: str, gguf: Path, flash: bool) -> float:
    sequences, prompt, new, phase = CASES[case]
    setting = gguf, ops.num_threads(), flash
    if sequences > 1:
        return peer.batch(*setting, sequences, prompt, new)[phase]
    return peer.alone(*setting, prompt, 0) if phase == "prefill" else peer.alone(*setting, 0, new)


def own_phase(llm: LLM, case: str) -> Phase:
    sequences, prompt, new, phase = CASES[case]
    params = SamplingParams(max_tokens=new, ignore_eos=True, temperature=0)
    return time_round(llm, text_prompts(llm.tokenizer, sequences, prompt), params)[phase]


def draw(rates: dict[str, list[float]], limits: list[float], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 10}
    figure, panels = plt.subplots(
        1, len(CASES), figsize=(9, 1.9), sharey=True, layout="constrained"
    )
    colours = ["#c8372d", *["#9aa3ad"] * (len(rates) - 1)]
    for index, (panel, case, limit) in enumerate(zip(panels, CASES, limits, strict=True)):
        bars = panel.barh(list(rates), [row[index] for row in rates.values()], color=colours)
        panel.bar_label(bars, fmt="%.0f", label_type="center", color="white")
        panel.axvline(limit, color="black", linestyle="--", linewidth=1)
        panel.set(title=f"{case}, tokens/s", xticks=[limit], xticklabels=[f"limit {limit:.0f}"])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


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
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="Needs matplotlib.")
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
                    rate = peer_rate(peer, case, arguments.gguf, flash)
                    rates[peer.name][case] = max(rates[peer.name][case], rate)

    own = [best[case].rate for case in CASES]
    limits = [best[case].limit(machine, weights_alone=True) for case in CASES]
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
    if arguments.chart:
        theirs = {name: [peer[case] for case in CASES] for name, peer in rates.items()}
        draw({"fastdeploy_rocm": own, **theirs}, limits, arguments.chart)


if __name__ == "__main__":
    main()
