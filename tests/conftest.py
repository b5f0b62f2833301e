import io
import os
import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

# With FD_TEST_DEVICE=rocm, ops/ and rocm/ run on the GPU. Otherwise Paddle is kept from seeing one.
ON_GPU = os.environ.get("FD_TEST_DEVICE") == "rocm"
if not ON_GPU:
    os.environ["CUSTOM_DEVICE_ROOT"] = ""
    collect_ignore = ["rocm"]

from tiny import DATA, TINY_MODELS, write_byte_tokenizer  # noqa: E402

from fastdeploy_rocm import LLM  # noqa: E402
from fastdeploy_rocm.entrypoints.cli.main import main  # noqa: E402
from fastdeploy_rocm.model_executor import ops  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=12 if ON_GPU else 40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    assert ops.current_device().is_gpu == ON_GPU
    if ON_GPU and item.get_closest_marker("cpu_only"):
        pytest.skip("of the CPU alone")


@pytest.fixture(params=ops.supported_isas()[: 1 if ON_GPU else None])
def isa(request):
    """Runs the test on every instruction set that this CPU has."""
    before = ops.isa()
    ops.set_isa(request.param)
    yield request.param
    ops.set_isa(before)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folders of the tiny checkpoints, each with a tokenizer, by name."""
    root = tmp_path_factory.mktemp("models")
    for name in TINY_MODELS:
        write_byte_tokenizer(shutil.copytree(DATA / name, root / name))
    return {name: root / name for name in TINY_MODELS}


@pytest.fixture
def moe_copy(tiny, tmp_path):
    return shutil.copytree(tiny["tiny_granite_moe"], tmp_path / "moe")


@pytest.fixture
def llama_copy(tiny, tmp_path):
    return shutil.copytree(tiny["tiny_llama"], tmp_path / "llama")


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny["tiny_granite_moe"], block_size=16)


@pytest.fixture
def cli(monkeypatch, capsys, tiny):
    """Runs the command in this process, and returns its status, output and errors."""

    def call(*words, stdin=b""):
        words = [str(tiny["tiny_granite_moe"]) if word == "MODEL" else str(word) for word in words]
        monkeypatch.setattr(sys, "argv", ["fastdeploy", *words])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def server(tiny):
    from server.running import started

    with started("--model", tiny["tiny_granite_moe"], "--block-size", "16") as running:
        yield running
    assert "failed" not in running.log
