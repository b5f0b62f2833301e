"""The GPU kernels and everything above them, on emulated GPUs."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from standin import kernels, runtime

from fastdeploy_rocm import LLM

TESTS = Path(__file__).parent
FASTDEPLOY = Path(sys.executable).with_name("fastdeploy")
SMALL = "--num-gpu-blocks-override", "4", "--max-num-seqs", "2", "--max-num-batched-tokens", "32"
SUITES = [(arch, folder) for folder in ("rocm", "ops") for arch in ("gfx942", "gfx1201")]


def run(*command, env):
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def complete(tiny, env, *flags):
    model = "--model", tiny["tiny_llama"], *SMALL
    return run(FASTDEPLOY, "complete", *model, "-q", "Hi", "--max-tokens", "3", *flags, env=env)


@pytest.fixture(scope="module", autouse=True)
def _compile_side_by_side():
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(kernels.library, kernels.ARCHS))


@pytest.fixture(scope="module")
def broken_kernels(tmp_path_factory):
    """As if AMD's layout were not what its documents say."""
    folder = tmp_path_factory.mktemp("broken")
    header = (runtime.CUSTOM_OPS / "gpu" / "matrix_amd.h").read_text()
    right = "return lane / 16 * kLaneColumns;"
    assert right in header
    (folder / "gpu").mkdir()
    wrong = header.replace(right, "return (lane / 16 ^ 1) * kLaneColumns;")
    (folder / "gpu" / "matrix_amd.h").write_text(wrong)
    return kernels.library("gfx942", f"-I{folder}")


@pytest.fixture(scope="module")
def emulated():
    """The long runs, side by side, as each keeps one core busy."""

    def cases(arch):
        return kernels.check(kernels.library(arch), kernels.ARCHS[arch][1])

    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = {}
        for arch, folder in SUITES:
            env = kernels.environment(arch) | {"FD_TEST_DEVICE": "rocm"}
            runs[arch, folder] = pool.submit(run, *command, TESTS / folder, env=env)
        yield runs | {arch: pool.submit(cases, arch) for arch in kernels.ARCHS}


@pytest.mark.parametrize("arch", kernels.ARCHS)
def test_r7_r8_every_kernel_on_every_layout(emulated, arch):
    result = emulated[arch].result()
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("arch", "folder"), SUITES)
def test_through_paddle_at_both_wave_sizes(emulated, arch, folder):
    result = emulated[arch, folder].result()
    assert result.returncode == 0, result.stdout + result.stderr


def test_wrong_kernels_are_caught_and_refused(tiny, broken_kernels):
    assert "FAILED linear" in kernels.check(broken_kernels, 64).stdout
    env = kernels.environment() | {"FD_ROCM_KERNELS": str(broken_kernels)}
    result = complete(tiny, env)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "gives wrong results: 'linear" in line

    script = (
        "import paddle; from fastdeploy_rocm.model_executor.ops import skinny_gemm; "
        "x = paddle.empty([1, 8], 'bfloat16'); skinny_gemm(x, x)"
    )
    assert "gives wrong results" in run(sys.executable, "-c", script, env=env).stderr

    result = run(FASTDEPLOY, "check-device", "--shapes", "small", env=env)
    assert result.returncode == 1
    assert 0 < result.stdout.count("WRONG") < len(result.stdout.splitlines()) - 10


def test_check_device_reports_every_op_beside_hipblas(tmp_path):
    env = kernels.environment("gfx950")
    shutil.copytree(env["ROCM_PATH"], tmp_path, dirs_exist_ok=True)
    blas = runtime.compile_cached(
        "libhipblas.so", [runtime.HERE / "blas.cc"], [f"-I{runtime.CUSTOM_OPS}"]
    )
    shutil.copy(blas, tmp_path / "lib")
    result = run(
        FASTDEPLOY, "check-device", "--shapes", "small", env=env | {"ROCM_PATH": str(tmp_path)}
    )
    assert (result.returncode, result.stderr) == (0, "")
    rows = result.stdout.splitlines()
    assert "gfx950" in rows[0]
    assert rows[-1] == "Every op agrees with the CPU."
    names = (
        "rounding linear experts embedding norm take router top-k combine rotary attention "
        "sample adjust logprobs redundant grouped sigmoid replicas absorb"
    )
    assert {row.split()[0] for row in rows[3:-2]} == set(names.split())
    assert all(float(row.split()[-1]) > 0 for row in rows if row.startswith("linear"))


def test_the_commands_take_the_gpu_and_print_nothing_else(tiny, tmp_path):
    env, path = kernels.environment("gfx1100"), tmp_path / "result.json"
    result = complete(tiny, env, "--device", "rocm")
    assert (result.returncode, result.stderr) == (0, "")
    assert "gfx1100" in run(FASTDEPLOY, "collect-env", env=env).stdout

    env |= {"STANDIN_MEMORY": str(320 << 20), "STANDIN_COMPUTE_UNITS": "1"}
    model = "--model", tiny["tiny_granite_moe"], *SMALL, "--gpu-memory-utilization", "1"
    workload = "--input-len=8", "--output-len=3", "--num-iters=1", "--num-iters-warmup=0"
    result = run(FASTDEPLOY, "bench", "latency", *model, *workload, "--output-json", path, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    facts = json.loads(path.read_text())
    assert facts["device"] == "rocm"
    assert "gfx1100" in facts["gpu"]


@pytest.mark.parametrize(
    ("change", "cause", "warns"),
    [
        ({"STANDIN_ARCH": "gfx1030"}, "is a gfx1030, and the kernels were built for gfx942", True),
        ({"FD_ROCM_KERNELS": "absent.so"}, "built without its ROCm kernels", True),
        ({"STANDIN_DEVICES": "0"}, "ROCm finds no GPU", False),
        ({"CUSTOM_DEVICE_ROOT": ""}, "Paddle has not loaded the plugin", True),
    ],
)
def test_r8_without_a_usable_gpu_auto_is_the_cpu_and_rocm_an_error(tiny, change, cause, warns):
    env = kernels.environment() | change
    result = complete(tiny, env, "--device", "rocm")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in line
    result = complete(tiny, env)
    assert result.returncode == 0
    assert [cause in line for line in result.stderr.splitlines()] == [True] * warns


def test_a_broken_runtime_is_not_called_absent(tiny, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so.7").write_text("not a library")
    env = {"ROCM_PATH": str(tmp_path), "HIP_VISIBLE_DEVICES": "-1"}
    result = complete(tiny, env, "--device", "rocm")
    assert "there is no rocm device" in result.stderr
    assert "not installed" not in result.stderr


@pytest.mark.parametrize(
    ("megabytes", "words", "message"),
    [
        (1, "complete", "for the GPU's self-check: the GPU had 1.0 MB free of 1.0 MB"),
        (400, "complete --max-num-batched-tokens 1000000", "max_num_batched_tokens=1000000"),
        (8, "check-device", "free of 8.4 MB; try --shapes small"),
    ],
)
def test_running_out_of_memory_says_what_to_change(tiny, megabytes, words, message):
    env = kernels.environment() | {"STANDIN_MEMORY": str(megabytes << 20)}
    command, *flags = words.split()
    result = (
        complete(tiny, env, *flags) if command == "complete" else run(FASTDEPLOY, command, env=env)
    )
    (line,) = result.stderr.splitlines()
    assert message in line


FIRST_CALL_IN_A_CAPTURE = """
import paddle, pytest
from paddle.device.cuda.graphs import CUDAGraph
from fastdeploy_rocm.model_executor import ops

x = paddle.ones([2, 8], "bfloat16")
for _ in ("not yet opened", "opened but not checked"):
    graph = CUDAGraph()
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="call the op once before"):
        ops.skinny_gemm(x, x)
    graph.capture_end()
    graph.reset()
    ops.find_gpu()
assert (ops.to_array(ops.skinny_gemm(x, x)) == 8).all()
"""


def test_a_first_call_in_a_capture_is_refused_and_leaves_it_whole():
    result = run(sys.executable, "-c", FIRST_CALL_IN_A_CAPTURE, env=kernels.environment())
    assert result.returncode == 0, result.stderr


EXIT_WHILE_GENERATING = """
import sys, threading
from fastdeploy_rocm import LLM, SamplingParams

def work():
    llm = LLM(sys.argv[1], device=sys.argv[2], num_gpu_blocks_override=8, max_num_seqs=1,
              max_num_batched_tokens=16)
    while True:
        for _ in llm.generate([1, 2], SamplingParams(max_tokens=50, ignore_eos=True), stream=True):
            started.set()

started = threading.Event()
threading.Thread(target=work, daemon=True).start()
assert started.wait(100)
"""


@pytest.mark.parametrize("device", ["cpu", "rocm"])
def test_exit_while_a_daemon_thread_generates(tiny, device):
    script = EXIT_WHILE_GENERATING, tiny["tiny_llama"], device
    result = run(sys.executable, "-c", *script, env=kernels.environment())
    assert (result.returncode, result.stderr) == (0, "")


def test_a_second_gpu(tiny):
    script = (
        "import sys, paddle; paddle.set_device('rocm:1'); from fastdeploy_rocm import *; "
        "llm = LLM(sys.argv[1], num_gpu_blocks_override=4, max_num_seqs=2); "
        "out = llm.generate([1, 2], SamplingParams(max_tokens=4, ignore_eos=True))[0]; "
        "print(llm.core.runner.device.index, len(out.outputs.token_ids))"
    )
    result = run(
        sys.executable, "-c", script, tiny["tiny_llama"], env=kernels.environment(devices=2)
    )
    assert (result.returncode, result.stdout) == (0, "1 4\n"), result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "rocm"}, "there is no rocm device"),
        ({"device": "cuda"}, "device: should be 'auto', 'cpu' or 'rocm'"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"compilation_config": "NONE"}, "compilation_config: expected a JSON object"),
        ({"compilation_config": {"cudagraph_mode": "off"}}, "cudagraph_mode: should be 'NONE'"),
        ({"compilation_config": {"level": 3}}, "compilation_config: unknown setting 'level'"),
    ],
)
def test_bad_settings_are_named(tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny["tiny_llama"], **settings)
