"""Ranks that die, freeze or lose their supervisor."""

import os
import random
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from server.running import COMPLETIONS, MODULE, is_gone, started, wait_until

from fastdeploy_rocm import LLM, SamplingParams

from .jobs import EP, in_ranks, layout, ranks_under, requests, together

TWO_RANKS = "-dp", "2", "--enable-expert-parallel"


def test_p4_twenty_kills_under_load_change_no_token(tiny, caplog):
    folder, rng = tiny["tiny_granite_moe"], random.Random(0)
    prompts, _ = requests(count=12, longest=300)
    params = [
        SamplingParams(seed=n, max_tokens=400, logprobs=1, ignore_eos=True) for n in range(12)
    ]
    expected = [out.outputs for out in LLM(folder).generate(prompts, params)]
    found, kills = [[] for _ in prompts], 0
    with LLM(folder, **layout(dp=2, **EP), max_num_seqs=4, max_num_batched_tokens=64) as llm:
        killer = None
        for count, out in enumerate(llm.generate(prompts, params, stream=True)):
            found[out.prompt_index] += zip(out.outputs.token_ids, out.outputs.logprobs, strict=True)
            if count % 200 == 100 and kills < 20:
                # From another thread, so that it lands anywhere in a step.
                if killer:
                    killer.join()
                if llm.core.is_ready and len(ranks := ranks_under(os.getpid())) == 2:
                    killer = threading.Timer(rng.random() / 500, rng.choice(ranks).kill)
                    killer.start()
                    kills += 1
    assert found == [list(zip(each.token_ids, each.logprobs, strict=True)) for each in expected]
    assert caplog.text.count(" died") == caplog.text.count("running again") == 20


LESS_FREE_AFTER_A_RESTART = """
from pathlib import Path
from fastdeploy_rocm.worker import budget

mark, whole = Path(__file__).with_name(f"started{RANK}"), budget.host_allowance
size = (1 << 20) - 100_000 * mark.exists()
budget.host_allowance = lambda *sizes: budget.Allowance(size, whole(*sizes).origin, False)
mark.touch()
"""


def test_p4_a_restart_keeps_the_cache_that_filled_the_memory_allowed(tiny, tmp_path):
    path = in_ranks(tmp_path, LESS_FREE_AFTER_A_RESTART)
    request = {"prompt": "Hello", "max_tokens": 5, "temperature": 0}
    with started("--model", tiny["tiny_granite_moe"], *TWO_RANKS, PYTHONPATH=path) as server:
        before = server.call(COMPLETIONS, request)[1]["choices"]
        ranks_under(server.process.pid)[1].kill()
        assert server.call(COMPLETIONS, request)[1]["choices"] == before


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
def test_p4_a_frozen_rank_is_named_and_an_interrupted_call_loses_nothing(tiny, caplog):
    folder = tiny["tiny_granite_moe"]
    expected = together(LLM(folder))
    with LLM(folder, **layout(dp=2, **EP), step_timeout=3) as llm:
        frozen = ranks_under(os.getpid())[1]
        frozen.suspend()
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            together(llm)
        frozen.resume()
        assert together(llm) == expected
        assert not caplog.text

        frozen.suspend()
        assert together(llm) == expected
    assert f"rank 1 (pid {frozen.pid}) is frozen" in caplog.text
    assert is_gone(frozen)


def test_p4_the_server_pauses_for_a_restart_and_gives_up_after_repeated_failures(tiny):
    body = {"prompt": "Hello", "max_tokens": 900, "seed": 1, "ignore_eos": True}

    def text():
        return "".join(each["choices"][0]["text"] for each in server.events(COMPLETIONS, body))

    def kill_a_rank(spared=()):
        rank = wait_until(
            lambda: [each for each in ranks_under(server.process.pid)[1:] if each not in spared]
        )[0]
        rank.kill()
        return rank

    with (
        started("--model", tiny["tiny_granite_moe"], *TWO_RANKS) as server,
        ThreadPoolExecutor() as pool,
    ):
        expected, first = text(), kill_a_rank()
        wait_until(lambda: server.call("/health")[0] == 503, 10)
        reply = pool.submit(text)
        wait_until(lambda: server.call("/health")[0] == 200)
        assert reply.result() == expected
        assert server.is_idle()

        killed = [first, kill_a_rank([first])]
        wait_until(lambda: server.call("/health")[0] == 503, 10)
        reply = pool.submit(server.call, COMPLETIONS, body)
        for _ in range(3):
            killed.append(kill_a_rank(killed))
        status, answer = reply.result()
        assert (status, server.finish()) == (503, 1)
    assert "failed 3 times in a row" in answer["error"]["message"]
    assert f"rank 1 (pid {first.pid}) died" in server.log
    assert "error: the ranks have failed 3 times in a row" in server.log.splitlines()[-1]


def test_p5_p6_servers_start_together_and_leave_nothing_behind(tiny):
    flags = ("--model", tiny["tiny_granite_moe"], *TWO_RANKS)
    shared_files = set(os.listdir("/dev/shm"))
    with ExitStack() as stack:
        loading, *servers = (stack.enter_context(started(*flags, wait=False)) for _ in range(5))
        wait_until(lambda: len(ranks_under(loading.process.pid)) == 2)
        children = psutil.Process(loading.process.pid).children(recursive=True)
        loading.process.kill()
        wait_until(lambda: all(map(is_gone, children)), 10)

        for server in servers:
            server.wait()
            assert server.call(COMPLETIONS, {"prompt": "Hi", "max_tokens": 2})[0] == 200
        ranks_under(servers[-1].process.pid)[0].suspend()
        endings = signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGKILL
        for server, ending in zip(servers, endings, strict=True):
            children = psutil.Process(server.process.pid).children(recursive=True)
            assert not any(each.net_connections("inet") for each in children)
            server.process.send_signal(ending)
            wait_until(lambda: all(map(is_gone, children)), 10)  # noqa: B023
            assert server.finish() == (-9 if ending == signal.SIGKILL else 0)
            assert len(server.log.splitlines()) == 1
    assert len(set(os.listdir("/dev/shm")) - shared_files) <= 1  # of the one killed as it started


def test_i3_a_rank_that_fails_to_load_ends_the_command_with_its_own_error(tiny, tmp_path):
    fault = (
        "import safetensors\n"
        "def unreadable(*_): raise OSError('this disk is failing')\n"
        "if RANK == 1: safetensors.safe_open = unreadable\n"
    )
    command = [*MODULE, "--model", tiny["tiny_granite_moe"], "--port", "0", *TWO_RANKS]
    path = in_ranks(tmp_path, fault)
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("fastdeploy: error: rank 1: ")
    assert line.endswith("this disk is failing")
