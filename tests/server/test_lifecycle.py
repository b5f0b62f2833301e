"""Starting, guarding, disconnecting and stopping."""

import json
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from server.running import CHAT, COMPLETIONS, is_gone, started, wait_until
from standin import kernels
from tiny import edit_tensors

from fastdeploy_rocm import SamplingParams
from fastdeploy_rocm.engine.scheduler import Scheduler
from fastdeploy_rocm.entrypoints.cli import serve
from fastdeploy_rocm.entrypoints.cli.flags import with_dashes
from fastdeploy_rocm.entrypoints.cli.parser import build_parser
from fastdeploy_rocm.entrypoints.openai.settings import ServerConfig

FASTDEPLOY = str(Path(sys.executable).with_name("fastdeploy"))
SHORT = {"prompt": "Hi", "max_tokens": 9, "temperature": 0}
ENDLESS = {"prompt": "x", "n": 256, "ignore_eos": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def settings(*words):
    return serve._settings(
        build_parser().parse_args(with_dashes(["serve", *map(str, words)])), ServerConfig
    )


def test_flags_in_either_spelling_win_over_the_file(tmp_path, capsys):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: m\nport: 1\nmax-model-len: 64\napi_key: k\ntensor_parallel_size: 1\nswap_space: 4\n"
    )
    peers = (
        "--trust-remote-code --engine_worker_queue_port 8002,8003 --enable-logprob --lm_head-fp32"
    )
    engine, server = settings("--config", path, "--max_model_len", 32, "-tp", 1, *peers.split())
    assert engine.model == "m"
    assert engine.max_model_len == 32
    assert server.port == 1
    assert server.host == "127.0.0.1"
    assert "'k'" not in repr(server)
    assert ["has no effect" in line for line in capsys.readouterr().err.splitlines()] == [True] * 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m --splitwise-role prefill", "--splitwise-role asks for prefill/decode"),
        ("m --pipeline_parallel_size 2", "--pipeline-parallel-size asks for pipeline"),
        ('m --speculative-config {"method":"mtp"}', "speculative decoding"),
        ("m --tool-call-parser llama", "not one of auto, none, granite"),
        ("m --model n", "two models"),
        ("m --api-key=", "not empty"),
        ("--port 1", "a model is required"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(words, message):
    with pytest.raises(ValueError, match=message):
        settings(*words.split())


def test_an_unknown_key_gets_a_suggestion(tmp_path):
    (tmp_path / "a.yaml").write_text("max_concurency: 4")
    with pytest.raises(ValueError, match="did you mean 'max_concurrency'"):
        settings("m", "--config", tmp_path / "a.yaml")


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=str)
def test_the_presets_load(path):
    assert settings("--config", path)[0].model


def test_the_key_of_a_vllm_deployment_is_used_unless_there_is_another(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a,b")
    for own, keys in (("", ["a,b"]), ("c,d", ["c", "d"])):
        monkeypatch.setenv("FD_API_KEY", own)
        assert [key.get_secret_value() for key in settings("m")[1].api_key] == keys


def test_s10_the_key_guards_every_route_but_health(tiny):
    port = free_port()
    with started(
        tiny["tiny_llama"],
        "--metrics-port",
        port,
        command=(FASTDEPLOY, "serve"),
        FD_API_KEY="sesame,other",
    ) as server:
        routes = server.call("/openapi.json", authorization="bearer other")[1]["paths"]
        assert {CHAT, "/metrics"} < routes.keys()
        for path in {*routes, "/openapi.json", "/ping", "/absent", "/health/"} - {"/health"}:
            for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "Bearer é"}):
                for method in ("GET", "POST", "OPTIONS"):
                    assert server.call(path, None, method, **headers)[0] == 401
        assert (server.call("/health")[0], server.call("/metrics", port=port)[0]) == (200, 401)

        server.key = "sesame"
        assert server.call("/metrics", port=port)[0] == 200
        assert server.call("/v1/models", port=port)[0] == 404
        assert server.call(COMPLETIONS, SHORT | {"prompt": "a secret"})[0] == 200
        assert server.call(COMPLETIONS, {"prompt": ["a secret", 1]})[0] == 400
        sockets = [
            *psutil.Process(server.process.pid).net_connections("all"),
            *server.engine.net_connections("all"),
        ]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {
            "127.0.0.1"
        }
        assert not any(each.laddr for each in server.engine.net_connections("all"))
    assert len(server.log.splitlines()) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_s4_a_client_that_leaves_frees_its_blocks(server, stream):
    expected = server.call(COMPLETIONS, SHORT)[1]["choices"]
    long_prompts = {
        "prompt": [[index % 256, index // 256, *[1] * 1000] for index in range(1000)],
        "max_tokens": 1,
    }
    for bodies in ([ENDLESS], [long_prompts], [ENDLESS, SHORT]):  # decoding, in prefill, and queued
        before, connections = server.metrics(), []
        for body in bodies:
            accepted = server.metrics()["requests_number_total"]
            connections.append(server.send(COMPLETIONS, body | {"stream": stream}))
            wait_until(lambda: server.metrics()["requests_number_total"] > accepted)  # noqa: B023
        wait_until(lambda: server.metrics()["num_requests_waiting"])
        for connection in reversed(connections):
            connection.close()
        wait_until(server.is_idle)
        finished = server.metrics()["request_success_total"] - before["request_success_total"]
        assert finished < (1000 if bodies[0] is long_prompts else 1)
    assert server.call(COMPLETIONS, SHORT)[1]["choices"] == expected


def test_a_long_prompt_holds_up_others_by_one_chunk(tiny, monkeypatch):
    from fastdeploy_rocm import LLM

    llm = LLM(tiny["tiny_llama"], max_num_batched_tokens=64)
    steps = []
    schedule = Scheduler.schedule
    stream = llm.generate([1], SamplingParams(max_tokens=99, ignore_eos=True), stream=True)
    next(stream)
    monkeypatch.setattr(
        Scheduler, "schedule", lambda self: steps.append(schedule(self)) or steps[-1]
    )
    llm.generate([2] * 630, SamplingParams(max_tokens=1))
    assert [[chunk.end - chunk.start for _, chunk in step] for step in steps] == [[1, 63]] * 10


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("loaded", [False, True])
def test_p5_no_process_outlives_the_server(tiny, number, loaded):
    with started(tiny["tiny_llama"], wait=loaded) as server:
        engine = server.engine
        server.process.send_signal(number)
        wait_until(lambda: is_gone(engine), 10)
        assert server.finish() in (
            (-number,) if number == signal.SIGKILL else (0,) if loaded else (0, -number)
        )
    assert "Traceback" not in server.log


@pytest.mark.parametrize(("seconds", "n", "ending"), [(60, 2, "length"), (0, 256, "shutting down")])
def test_sigterm_drains(tiny, seconds, n, ending):
    with started(tiny["tiny_llama"], "--timeout-graceful-shutdown", seconds) as server:
        response = server.send(COMPLETIONS, ENDLESS | {"n": n, "stream": True}).getresponse()
        server.engine.terminate()  # as a service manager signals the whole group
        server.process.terminate()
        *_, last, done, _ = response.read().decode().split("\n\n")
        assert (ending in last, done, server.finish()) == (True, "data: [DONE]", 0)
    with started(tiny["tiny_llama"], "--port", server.port) as again:
        assert again.call("/health")[0] == 200


def test_health_follows_the_engine(tiny):
    port = free_port()
    with started(tiny["tiny_llama"], "--port", port, wait=False) as server:
        server.engine.suspend()
        server.port = port
        assert (server.call("/health")[0], server.call(COMPLETIONS, SHORT)[0]) == (503, 503)
        server.engine.resume()
        server.wait()
        assert server.call("/health")[0] == 200

        server.engine.suspend()
        waiting = server.send(COMPLETIONS, SHORT)
        wait_until(lambda: server.call("/health")[0] == 503)
        server.engine.kill()
        assert (waiting.getresponse().status, server.finish()) == (503, 1)
    assert server.log.splitlines()[-1].startswith(
        "fastdeploy: error: the engine's process was ended by signal 9"
    )


def test_a_frozen_engine_fails_open_requests_after_step_timeout(tiny):
    with started(tiny["tiny_llama"], "--step-timeout", 1) as server:
        engine = server.engine
        stream = server.send(COMPLETIONS, ENDLESS | {"stream": True}).getresponse()
        engine.suspend()
        try:
            status, reply = server.call(COMPLETIONS, SHORT)
            *_, last, done, _ = stream.read().decode().split("\n\n")
            assert (status, done, server.finish()) == (503, "data: [DONE]", 1)
            assert is_gone(engine)
        finally:
            with suppress(psutil.NoSuchProcess):
                engine.kill()
    cause = "the engine's process is frozen: it has not answered within step_timeout of 1 s"
    assert cause in reply["error"]["message"]
    assert cause in last
    assert server.log.splitlines()[1:] == [f"fastdeploy: error: {cause}"]


def test_p6_servers_start_side_by_side_and_a_taken_port_is_named(tiny):
    with ExitStack() as stack:
        servers = [stack.enter_context(started(tiny["tiny_llama"], wait=False)) for _ in range(4)]
        for server in servers:
            server.wait()
            assert server.call(COMPLETIONS, SHORT)[0] == 200
        late = stack.enter_context(
            started("no-such-folder/no/model", "--port", server.port, wait=False)
        )
        assert late.finish() == 1
        assert f"port {server.port}: Address already in use" in late.log


def test_i3_the_engines_own_error_ends_the_command(llama_copy):
    edit_tensors(llama_copy, lambda tensors: tensors.pop("lm_head.weight", None))
    with started(llama_copy, wait=False) as server:
        assert server.finish() == 1
    assert server.log == "fastdeploy: error: the checkpoint lacks tensor 'lm_head.weight'\n"


def test_on_a_gpu(tiny):
    small = "--num-gpu-blocks-override 4 --max-num-seqs 2 --max-num-batched-tokens 32 --device rocm"
    with started(tiny["tiny_llama"], *small.split(), **kernels.environment()) as server:
        reply = server.call(
            COMPLETIONS, SHORT | {"guided_regex": "[ab]c", "logit_bias": {"98": 100}}
        )
        assert (reply[1]["choices"][0]["text"], "gfx942" in server.log) == ("bc", True)


def test_the_packages_own_clients(server, llm, cli):
    greedy = "--temperature", "0", "--max-tokens", "9"
    remote = cli("chat", "--url", f"{server.url}/v1", "-q", "Hi", *greedy)
    assert remote == cli("chat", "--model", "MODEL", "-q", "Hi", *greedy)
    sizes = "--num-prompts 6 --random-input-len 20 --random-output-len 5 --ignore-eos"
    status, report, _ = cli(
        "bench", "serve", "--port", server.port, "--model", "MODEL", *sizes.split()
    )
    assert status == 0
    assert "30" in report.split()


def test_run_batch_fails_bad_lines_alone(llm, cli, tmp_path):
    good = {"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": SHORT}
    lines = [
        good,
        "",
        "{broken",
        good | {"url": "/v1/embeddings"},
        good | {"body": {"prompt": [-1]}},
        good | {"custom_id": "z"},
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        "\r\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines),
        "utf-8-sig",
    )
    status, _, errors = cli("run-batch", "-i", source, "-o", target, "--model", "MODEL")
    results = [json.loads(line) for line in target.read_bytes().splitlines()]
    assert (status, "2 of 5 lines answered" in errors) == (1, True)
    assert [each["response"]["status_code"] for each in results] == [200, 400, 400, 400, 200]
    assert results[1]["error"]["message"].startswith("line 3:")
    expected = llm.generate("Hi", SamplingParams(max_tokens=9, temperature=0))[0].outputs.text
    assert results[4]["custom_id"] == "z"
    assert results[4]["response"]["body"]["choices"][0]["text"] == expected
    assert (
        "is the input file" in cli("run-batch", "-i", source, "-o", source, "--model", "MODEL")[2]
    )
