import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from fastdeploy_rocm import SamplingParams
from fastdeploy_rocm.config import EngineConfig, read_settings
from fastdeploy_rocm.entrypoints.cli.flags import engine_settings
from fastdeploy_rocm.entrypoints.cli.parser import build_parser

FASTDEPLOY = str(Path(sys.executable).with_name("fastdeploy"))
GREEDY = SamplingParams(temperature=0, max_tokens=9)


def run(*command, **env):
    return subprocess.run(
        command, capture_output=True, env=os.environ | env, timeout=120, check=False
    )


def test_i1_the_installed_command_prints_the_answer_and_nothing_else(llm):
    flags = "--temperature", "0", "--max_tokens=9", "--num-threads", "1"
    result = run(FASTDEPLOY, "complete", "--model", llm.config.model, "-q", "Hi", *flags)
    expected = llm.generate("Hi", GREEDY)[0].outputs.text + "\n"
    assert (result.returncode, result.stdout.decode(), result.stderr) == (0, expected, b"")


def test_i1_another_paddle_is_refused_with_both_versions(llm, tmp_path):
    (tmp_path / "paddle.py").write_text("__version__ = '2.6.2'")
    result = run(
        FASTDEPLOY, "chat", "--model", llm.config.model, "-q", "Hi", PYTHONPATH=str(tmp_path)
    )
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert "found paddlepaddle 2.6.2" in line
    assert "only 3.3.1" in line


def test_paddle_leaves_a_scripts_logging_alone():
    script = "import logging, fastdeploy_rocm.model_executor.ops; logging.getLogger('a').info('b')"
    result = run(sys.executable, "-c", script)
    assert (result.returncode, result.stderr) == (0, b"")


def test_help_does_not_import_paddle():
    result = run(FASTDEPLOY, "chat", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert b"pydantic" in result.stderr
    assert b"paddle" not in result.stderr
    for name in EngineConfig.model_fields:
        assert "--" + name.replace("_", "-") in result.stdout.decode()


def test_collect_env_and_a_forced_instruction_set():
    assert (
        b"Kernels          portable" in run(FASTDEPLOY, "collect-env", FD_CPU_ISA="portable").stdout
    )
    assert b"FD_CPU_ISA must be" in run(FASTDEPLOY, "collect-env", FD_CPU_ISA="mmx").stdout


def test_ctrl_c_ends_the_process_without_a_traceback(llm):
    command = [FASTDEPLOY, "chat", "--model", llm.config.model]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        process.stdin.write(b"Hi\n")
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert b"Traceback" not in process.stderr.read()


def test_ctrl_c_at_the_prompt_restores_the_terminal(llm):
    outer, inner = pty.openpty()
    fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before, seen = termios.tcgetattr(inner), b""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
    with subprocess.Popen([FASTDEPLOY, "chat", "--model", llm.config.model], **pipes) as process:
        while b"> " not in seen:
            seen += os.read(outer, 1000)
        os.write(outer, b"z")
        while not seen.endswith(b"z"):  # echoed, so the command is now waiting for keys
            seen += os.read(outer, 1000)
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert b"Loading weights" in seen
    assert termios.tcgetattr(inner) == before


@pytest.mark.parametrize("kilobytes", [850_000, 1_400_000])
def test_too_little_address_space(llm, kilobytes):
    command = f'ulimit -v {kilobytes}; exec "$0" chat --model "$1" -q Hi'
    result = run("sh", "-c", command, FASTDEPLOY, llm.config.model, OPENBLAS_NUM_THREADS="1")
    (line,) = result.stderr.decode().splitlines()
    assert "too little memory" in line


def test_clear_and_a_line_that_is_not_utf8(cli, llm):
    answer = llm.chat([{"role": "user", "content": "one"}], GREEDY)[0].outputs.text + "\n"
    flags = "--model", "MODEL", "--temperature", 0, "--max-tokens", 9
    status, out, err = cli("chat", *flags, stdin=b"one\n/clear\n\xff\none\n")
    assert (status, out, err.count("\n")) == (1, answer * 2, 1)
    assert "not valid Unicode" in err


def test_chat_keeps_its_history_and_survives_a_bad_turn(cli, llm):
    history, expected = [{"role": "system", "content": "S"}], ""
    for question in ("one", "two"):
        history.append({"role": "user", "content": question})
        answer = llm.chat(history, GREEDY)[0].outputs.text
        history.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    flags = "--system-prompt", "S", "--temperature", 0, "--max-tokens", 9
    lines = b"\xef\xbb\xbfone\r\n\r\n" + b"x" * 2000 + b"\r\ntwo"
    status, out, err = cli("chat", "--model", "MODEL", *flags, stdin=lines)
    assert (status, out, err.count("\n")) == (1, expected, 1)
    assert "too long" in err


def test_a_terminal_gets_no_control_characters(cli, monkeypatch):
    words = "complete", "--model", "MODEL", "-q", "a", "--seed", 1, "--temperature", 9
    controls = set(map(chr, range(32))) - {"\n", "\t"}
    assert controls & set(cli(*words)[1])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert not controls & set(cli(*words)[1])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required"),
        ("chat --block-size 8 -q a", "--model is required"),
        ("chat --model /no/such/folder -q a", "/no/such/folder"),
        ("chat --model MODEL --quick=", "empty"),
        ("chat --model MODEL --max-model-length 5", "did you mean --max-model-len"),
        ("chat --model MODEL --block-size 0", "block_size"),
        ("chat --model MODEL --temperature hot", "temperature"),
        ("chat --model MODEL --dtype float16", "dtype"),
        ("chat --config /no/such.yaml", "/no/such.yaml"),
        ("bench latency --model MODEL --input-len 5000", "max_model_len"),
        ("bench latency --model MODEL --output-json /no/such/file", "--output-json"),
    ],
)
def test_bad_input_gets_one_line(cli, words, message):
    status, out, err = cli(*words.split())
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert message in err


@pytest.mark.parametrize("words", ["latency --batch-size 3", "throughput --num-prompts 3"])
def test_benchmarks_report_speed_and_limits(cli, tmp_path, words):
    sizes = "--input-len", 20, "--output-len", 4, "--num-iters", 1, "--num-iters-warmup", 0
    path = tmp_path / "out.json"
    status, out, _ = cli("bench", *words.split(), "--model", "MODEL", *sizes, "--output-json", path)
    result = json.loads(path.read_text())
    assert status == 0
    assert result["version"] == 1
    assert list(result["phases"]) == ["prefill", "decode", "total"]
    total = result["phases"]["total"]
    assert total["tokens_per_s"] * result["latencies"][0] == pytest.approx(3 * (20 + 3))
    assert f"{total['limit']:.1f}" in out


def test_flags_win_over_yaml_as_people_save_it(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_bytes(b"\xef\xbb\xbfModel: m\r\n\r\nblock-size: 8\r\nmax_num_seqs: 2\r\n")
    words = ["chat", "--config", str(path), "--max-num-seqs", "3", "--no-enable-prefix-caching"]
    config = EngineConfig(**engine_settings(build_parser().parse_args(words)))
    assert config == EngineConfig(
        model="m", block_size=8, max_num_seqs=3, enable_prefix_caching=False
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("blocksize: 8", "did you mean 'block_size'"),
        ("block_size: 8\nblock-size: 4", "set twice"),
        ("- a", "name: value"),
        ("a: b: c", "line 1"),
        ("model: !!python/name:os.getcwd", "constructor"),
        pytest.param("[" * 5000, "a.yaml", id="deep"),
        pytest.param("#" * 100_000, "at most", id="large"),
    ],
)
def test_bad_yaml(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(ValueError, match=rf"\A.*{message}.*\Z"):
        read_settings(tmp_path / "a.yaml")
