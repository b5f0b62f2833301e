import shutil

import pytest
from hypothesis import HealthCheck, settings
from tiny import DATA, TINY_MODELS, write_byte_tokenizer

from fastdeploy_rocm import LLM
from fastdeploy_rocm.model_executor import ops

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(params=ops.supported_isas())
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
