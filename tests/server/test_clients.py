import json
import math
import os
import socket
import statistics
import subprocess
import sys
import threading
from itertools import pairwise
from pathlib import Path

import pytest
from server.mock_openai import DONE, Reply, delta, event, refusal, running_mock, usage

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.entrypoints.bench.serve_report import Report
from fastdeploy_rocm.entrypoints.bench.serve_settings import Reporting, Traffic
from fastdeploy_rocm.entrypoints.bench.traffic import Outcome, arrival_times
from fastdeploy_rocm.entrypoints.bench.workloads import text_prompts
from fastdeploy_rocm.entrypoints.cli import generate


@pytest.fixture
def mock():
    with running_mock() as server:
        yield server


@pytest.fixture
def closed_url():
    """A port that is held, so that no other program takes it, but not listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _no_default_server_or_key(monkeypatch, closed_url):
    monkeypatch.setattr(generate, "DEFAULT_URL", closed_url + "/v1")
    for name in ("OPENAI_API_KEY", "FD_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def bench(cli, mock, tiny, tmp_path):
    """Returns the status, output, errors and saved result of a small run."""

    def call(*words):
        path = tmp_path / "results" / "out.json"
        path.unlink(missing_ok=True)
        mock.bodies.clear()
        outcome = cli(
            *("bench", "serve", "--port", mock.server_port, "--tokenizer", tiny["tiny_llama"]),
            *("--num-prompts", 4, "--random-input-len", 20, "--random-output-len", 5),
            *("--max-concurrency", 1, "--result-dir", path.parent, "--result-filename", path.name),
            *words,
        )
        return *outcome, json.loads(path.read_text()) if path.exists() else None

    return call


def said(body):
    return [message["content"] for message in body["messages"]]


def test_a_remote_conversation(cli, mock):
    mock.script = [Reply([delta(reasoning_content="hm"), delta(content="A"), DONE])]
    mock.script.append(refusal(400, {"error": {"message": "too long"}}))
    lines = b"one\nbad\n\xff\ntwo\n/clear\nthree\n"
    status, out, err = cli("chat", "--url", mock.url + "/v1/", "--system-prompt", "S", stdin=lines)
    assert (status, out) == (1, "A\néé\néé\n")
    reasoning, refused, undecodable = err.splitlines()
    assert reasoning == "hm"
    assert "400: too long (earlier turns" in refused
    assert "not valid Unicode" in undecodable
    assert list(map(said, mock.bodies[2:])) == [["S", "one", "A", "two"], ["S", "three"]]
    assert (set(mock.paths), mock.bodies[0]["model"]) == ({"/v1/chat/completions"}, "first")


@pytest.mark.parametrize("flag", ["--model", "--model-name"])
def test_complete_sends_only_the_flags_given(cli, mock, flag):
    words = "--url", mock.url, flag, "m", "--temperature", 0, "--max-tokens", 3, "-q", "Hi"
    assert cli("complete", *words) == (0, "ééé\n", "")
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    expected = {"model": "m", "prompt": "Hi", "temperature": 0, "max_tokens": 3, **stream}
    assert (mock.paths, mock.bodies) == (["/v1/completions"], [expected])


def test_where_the_key_comes_from(cli, mock, monkeypatch):
    words = "chat", "--url", mock.url, "-q", "a"
    cli(*words)
    for name in ("FD_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, name)
        cli(*words)
    cli(*words, "--api-key", "flag")
    assert mock.keys == [None, "Bearer FD_API_KEY", "Bearer OPENAI_API_KEY", "Bearer flag"]


def test_the_default_server(cli, mock, monkeypatch):
    for words in ((), ("--model-name", "m")):
        status, out, err = cli("chat", "-q", "a", *words)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert f"nothing answers at {generate.DEFAULT_URL}" in err
        assert "--model" in err
    monkeypatch.setattr(generate, "DEFAULT_URL", mock.url + "/v1")
    assert cli("chat", "-q", "a") == (0, "éé\n", "")


def test_events_split_anywhere_and_in_other_dialects(cli, mock):
    stream = b": ping\n\n" + delta(role="assistant", content=None) + delta(reasoning="r")
    stream += delta(content="é").replace(b"data: ", b"data:") + delta("length")
    mock.script = [Reply([bytes([byte]) for byte in stream.replace(b"\n", b"\r\n")])]
    status, out, err = cli("chat", "--url", mock.url, "-q", "a")
    assert (status, out) == (0, "é\n")
    assert err.startswith("r\nfastdeploy: the answer ends here")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (refusal(401, {"error": "Unauthorized"}), "401: Unauthorized"),
        (refusal(404, {"detail": "Not Found"}), "404: Not Found"),
        (Reply([b"<p>\nBad\x1b</p>" * 9000], 502, "text/html"), "502: <p> Bad </p>"),
        (refusal(200, {"choices": []}), "no event stream"),
        (Reply([event(error={"message": "out of\nmemory"}), DONE]), "mid-stream: out of memory"),
        (Reply([b'error: {"message": "full"}\n\n']), "mid-stream: full"),
        (Reply([b"data: {oops\n\n"]), "cannot be read"),
        (Reply([delta(role="assistant")]), "ended before"),
        (Reply([delta(role="assistant")], cut_off=True), "broke before"),
    ],
)
def test_a_failure_is_one_line(cli, bench, mock, reply, message):
    mock.script = [reply] * 2
    status, out, err = cli("chat", "--url", mock.url, "-q", "a")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    status, _, err, result = bench()
    assert (status, result["completed"], result["failed"], err.count("\n")) == (0, 3, 1, 1)
    assert message in err


def test_a_broken_answer_ends_its_line_and_is_forgotten(cli, mock):
    mock.script = [Reply([delta(content="par"), event(error="gone")])]
    assert cli("chat", "--url", mock.url, stdin=b"one\ntwo\n")[:2] == (1, "par\néé\n")
    assert said(mock.bodies[1]) == ["two"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--url URL --block-size 8", "--block-size"),
        ("--url URL --config a.yaml", "--config"),
        ("--url URL --model a --model-name b", "give one"),
        ("--url URL", "lists no model"),
        ("--url nonsense", "http://"),
        ("--model /no/such/folder --api-key k", "add --url"),
    ],
)
def test_bad_chat_flags(cli, mock, words, message):
    mock.models = []
    status, out, err = cli("chat", "-q", "a", *words.replace("URL", mock.url).split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_clients_import_no_paddle_and_help_no_http(mock, tiny):
    def imports(*words):
        command = Path(sys.executable).with_name("fastdeploy"), *words
        env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "OPENAI_API_KEY": "k"}
        return subprocess.run(command, capture_output=True, env=env, check=True).stderr

    assert b"aiohttp" not in imports("bench", "serve", "--help")
    assert b"paddle" not in imports("chat", "--url", mock.url, "-q", "a")
    words = "--base-url", mock.url, "--tokenizer", tiny["tiny_llama"], "--num-prompts", "1"
    assert b"paddle" not in imports("bench", "serve", *words)


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_bench_serve_counts_and_saves(bench, mock, backend):
    status, out, err, result = bench(
        *("--backend", backend, "--save-detailed", "--api-key", "secret"),
        *("--percentile-metrics", "ttft,e2el", "--goodput", "ttft:1e9", "tpot:1e9"),
    )
    assert (status, err, result["version"], result["failed"]) == (0, "", 1, 0)
    assert (result["total_output_tokens"], result["generated_texts"]) == (20, ["é" * 5] * 4)
    assert list(map(len, result["itls"])) == [4] * 4
    assert result["request_goodput"] == result["request_throughput"] == 4 / result["duration"]
    assert ("E2EL" in out, "ITL" in out, "secret" in str(result)) == (True, False, False)
    assert set(mock.paths) == {"/v1/completions" if backend == "openai" else "/v1/chat/completions"}


def test_tokens_are_counted_from_usage_not_chunks(bench, mock):
    last = event(choices=[{"text": "abc", "finish_reason": "length"}], usage=usage(7, 3))
    mock.script = [Reply([last]), Reply([delta(content="a"), DONE])]
    _, _, err, result = bench("--num-prompts", 2)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (7, 3)
    assert (result["failed"], result["mean_itl_ms"], "no usage" in err) == (1, None, True)


def test_text_prompts_are_those_of_the_offline_benchmark(bench, mock, tiny):
    bench("--dataset-name", "text")
    tokenizer = Tokenizer(Checkpoint.open(str(tiny["tiny_llama"])))
    assert [body["prompt"] for body in mock.bodies] == text_prompts(tokenizer, 4, 20)


def test_random_prompts(bench, mock):
    def prompts(seed):
        flags = "--random-prefix-len", 6, "--random-range-ratio", 0.1, "--num-prompts", 40
        bench("--seed", seed, *flags)
        return [body["prompt"] for body in mock.bodies]

    first = prompts(1)
    assert first == prompts(1) != prompts(2)
    assert {len(prompt) - 6 for prompt in first} == {18, 19, 20, 21, 22}
    assert len({tuple(prompt[:6]) for prompt in first}) == 1
    assert max(map(max, first)) < 256


def test_concurrency_reaches_its_limit_and_no_more(bench, mock):
    mock.gate = threading.Barrier(3)
    assert bench("--num-prompts", 12, "--max-concurrency", 3)[3]["completed"] == 12
    assert mock.most_waiting == 3


def test_hyperparameters_are_merged_and_flags_win(bench, mock, tmp_path):
    path = tmp_path / "a.yaml"
    path.write_text("\ufefftop_p: 0.5\ntop_k: 9\nstream: false\nmetadata: {min_tokens: 2}")
    bench("--hyperparameter-path", path, "--top-k", 3, "--ignore-eos", "--request-rate", "inf")
    expected = {"top_p": 0.5, "top_k": 3, "metadata": {"min_tokens": 2}, "ignore_eos": True}
    assert mock.bodies[0].items() >= (expected | {"stream": True}).items()
    path.write_text("- a")
    assert "not a YAML map" in bench("--hyperparameter-path", path)[2]


def test_all_requests_failing_is_status_1(bench, closed_url):
    status, _, err, result = bench("--base-url", closed_url, "--model", "m")
    assert (status, result["failed"], result["mean_ttft_ms"]) == (1, 4, None)
    assert "4 of 4 requests failed; the first: nothing answers" in err


def test_sharegpt_with_a_bom_and_malformed_entries(bench, mock, tmp_path):
    def entry(*texts):
        return {"conversations": [{"value": text} for text in texts]}

    def sent(entries, encoding):
        (tmp_path / "a.json").write_text(json.dumps(entries), encoding)
        status, _, err, _ = bench("--dataset-path", tmp_path / "a.json")
        assert status == 0
        return [(*said(body), body["max_tokens"]) for body in mock.bodies], err

    good = [entry(f"question {size}", "a" * size) for size in range(2, 12)]
    bad = [None, "a", {}, {"conversations": {}}, entry("a"), entry(1, 2), entry("\ud800abcd", "b")]
    expected, err = sent(good, "utf-8")
    assert (err, len(set(expected))) == ("", 4)
    assert all(question == f"question {size}" and size >= 4 for question, size in expected)
    for encoding in ("utf-8-sig", "utf-16"):
        found, err = sent(bad + good, encoding)
        assert (found, "skipped 7 entries" in err) == (expected, True)
    assert "prompts repeat" in sent(good[-1:], "utf-8")[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{", "not valid JSON"),
        ("{}", "ShareGPT's form"),
        ('[{"conversations": [{"value": "a"}, {"value": "b"}]}]', "no conversation"),
    ],
)
def test_unusable_sharegpt(bench, tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    status, _, err, _ = bench("--dataset-path", tmp_path / "a.json")
    assert (status, err.count("\n"), message in err) == (1, 1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--dataset-name sharegpt", "--dataset-path"),
        ("--request-rate nan", "request_rate"),
        ("--goodput ttft", "NAME:MILLISECONDS"),
        ("--goodput itl:5", "goodput"),
        ("--percentile-metrics ttft,s_itl", "s_itl"),
        ("--metric-percentiles 101", "metric_percentiles"),
        ("--tokenizer /no/such/folder", "--tokenizer"),
        ("--result-filename .", "cannot be written"),
    ],
)
def test_bad_bench_flags_send_nothing(bench, mock, words, message):
    status, out, err, _ = bench(*words.split())
    assert (status, out, err.count("\n"), mock.bodies) == (1, "", 1, [])
    assert message in err


def test_the_statistics():
    outcomes = [
        Outcome(input_len=10, output_len=3, ttft=1, e2el=5, itl=[1, 3]),
        Outcome(input_len=6, output_len=1, ttft=3, e2el=3),
        Outcome(error="no"),
    ]
    settings = Reporting(metric_percentiles="25,99.5", goodput=["ttft:2000"])
    expected = {"completed": 2, "failed": 1, "request_goodput": 0.125, "output_throughput": 0.5}
    expected |= {"total_token_throughput": 2.5, "mean_tpot_ms": 2000, "std_ttft_ms": 1000}
    expected |= {"p25_itl_ms": 1500, "median_e2el_ms": 4000, "p99.5_ttft_ms": 2990}
    result = Report({}, outcomes, 8, settings).as_json()
    assert {key: result[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.25, 1, math.inf])
def test_arrivals_have_the_rate_and_burstiness_asked_for(burstiness):
    times = arrival_times(Traffic(request_rate=10, burstiness=burstiness), 20_000, seed=0)
    gaps = [after - before for before, after in pairwise(times)]
    assert statistics.fmean(gaps) == pytest.approx(0.1, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.1 / burstiness**0.5, rel=0.05, abs=1e-9)
