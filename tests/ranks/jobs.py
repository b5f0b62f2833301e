"""Runs a module's function on several ranks under mpiexec, and requests on several layouts."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
from tiny import bits, golden_errors

from fastdeploy_rocm import SamplingParams

MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")
# MPICH then takes the ranks of this machine for those of two.
TWO_HOSTS = {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
EP = {"enable_expert_parallel": True}
EPLB = {**EP, "enable_eplb": True}


def on_ranks(size, *words, **variables):
    """What a Python command printed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [MPIEXEC, "-n", str(size), sys.executable, *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call_on_ranks(size, body, **variables):
    code = f"from {body.__module__} import {body.__name__} as body; body(); print('finished')"
    assert on_ranks(size, "-c", code, **variables).count("finished") == size


def layout(tp=1, dp=1, **more):
    return {"tensor_parallel_size": tp, "data_parallel_size": dp, "num_threads": 1} | more


def keep_moving(llm):
    """Starts a round for a new random load whenever the last has ended."""
    balancer, rng = llm.core.balancer, np.random.default_rng(0)
    work, shape = balancer.work, balancer.window.total().shape

    def restless():
        if not balancer.is_busy:
            balancer.begin_round(rng.pareto(1, shape))
        work()

    balancer.work = restless


def afd(attention, ffn, stages, **more):
    sizes = {"num_attention_ranks": attention, "num_ffn_ranks": ffn, "num_afd_stages": stages}
    return {"afd_config": sizes | more, "num_threads": 1}


def requests(count=9, longest=150):
    """Prompts and lengths so uneven that ranks are idle, and in different phases, at times."""
    rng = np.random.default_rng(0)
    lengths = np.geomspace(longest, 1, count).astype(int)
    prompts = [rng.integers(256, size=length).tolist() for length in lengths]
    params = [
        SamplingParams(
            max_tokens=1 + index * 5 % 12,
            temperature=index % 2,
            seed=index,
            logprobs=3,
            prompt_logprobs=1 if index % 3 == 1 else None,
            repetition_penalty=1 + index % 3 / 8,
            ignore_eos=True,
        )
        for index in range(count)
    ]
    return prompts, params


def together(llm, **sizes):
    return list(map(bits, llm.generate(*requests(**sizes))))


def alone(llm, **sizes):
    return [bits(llm.generate(*each)[0]) for each in zip(*requests(**sizes), strict=True)]


def golden_error(llm, folder, tokens=None):
    return golden_errors(llm, folder, tokens).mean()


def ranks_under(pid):
    """The rank processes below a process, in order."""
    found = {}
    for process in psutil.Process(pid).children(recursive=True):
        try:
            if process.parent().name().startswith("mpiexec") and "PMI_RANK" in process.environ():
                found[int(process.environ()["PMI_RANK"])] = process
        except (psutil.Error, AttributeError):
            continue
    return [found[rank] for rank in sorted(found)]


def in_ranks(folder, code):
    """The PYTHONPATH under which each rank runs this code as it starts, with its `RANK` set."""
    (folder / "in_ranks.py").write_text("import os\nRANK = int(os.environ['PMI_RANK'])\n" + code)
    (folder / "sitecustomize.py").write_text(
        "import os\nif 'PMI_RANK' in os.environ: import in_ranks\n"
    )
    return os.pathsep.join([str(folder), *sys.path])
