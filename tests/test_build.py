"""What the build chooses and ships. Its compilers are scripts that write down their arguments."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from fd_build import hip

ROOT = Path(__file__).resolve().parents[1]
OPS = "fastdeploy_rocm/model_executor/ops/libfd_ops.so"
GPU = "fastdeploy_rocm/model_executor/ops/libfd_gpu.so"
PLUGIN = "paddle_custom_device/libfd_rocm.so"

# An output holds the command that made it, then the contents of the objects that it links.
COMPILER = """#!/bin/sh
for word; do
    case "$word" in --offload-arch=*)
        case " {unknown} " in *" ${{word#*=}} "*) echo "error: no such target" >&2; exit 1; esac
    esac
    [ "$last" = -o ] && out=$word
    last=$word
done
[ -n "$out" ] || exit 0
echo "$@" > "$out"
for word; do
    case "$word" in "$out") ;; *.o) read -r line < "$word"; echo "$line" >> "$out"; esac
done
"""


def write_compiler(path: Path, unknown: str = "") -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(COMPILER.format(unknown=unknown))
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def no_rocm(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("HIPCXX", "ROCM_PATH", "FD_ROCM_ARCHS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(hip, "DEFAULT_ROOT", tmp_path / "opt")


def chosen_archs() -> list[str] | None:
    choice = hip.choose_build()
    return choice and choice[1]


def test_compilers_are_found_in_order(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "named"))
    assert hip.choose_build() is None
    for place, options in [
        ("opt/llvm/bin/clang++", [f"--rocm-path={tmp_path / 'opt'}"]),
        ("bin/hipcc", []),
        ("bin/amdclang++", []),
        ("named/lib/llvm/bin/clang++", [f"--rocm-path={tmp_path / 'named'}"]),
        ("named/bin/amdclang++", [f"--rocm-path={tmp_path / 'named'}"]),
    ]:
        compiler = hip.Compiler((write_compiler(tmp_path / place), *options))
        assert hip.choose_build() == (compiler, list(hip.ARCHS))
    own = write_compiler(tmp_path / "my compiler")
    monkeypatch.setenv("HIPCXX", f"'{own}' --option")
    assert hip.find_compiler() == hip.Compiler((own, "--option"))


@pytest.mark.parametrize(
    ("setting", "archs"),
    [
        ("gfx1100,gfx942", ["gfx942", "gfx1100"]),
        (" gfx950; gfx90a gfx950;", ["gfx90a", "gfx950"]),
        ("", list(hip.ARCHS)),
        ("none", None),
    ],
)
def test_targets_can_be_narrowed(
    setting: str, archs: list[str] | None, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    write_compiler(tmp_path / "bin/hipcc")
    monkeypatch.setenv("FD_ROCM_ARCHS", setting)
    assert chosen_archs() == archs


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FD_ROCM_ARCHS", "gfx942,gfx906", "no kernels for 'gfx906'.*gfx90a, gfx942"),
        ("FD_ROCM_ARCHS", "gfx942", "ROCm's compiler is not under"),
        ("HIPCXX", "absent++ -O1", "HIPCXX names 'absent"),
    ],
)
def test_a_setting_that_cannot_be_met_is_an_error(
    name: str, value: str, message: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        hip.choose_build()


def test_an_old_compiler_builds_what_it_can_unless_asked_for_more(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    write_compiler(tmp_path / "bin/hipcc", unknown="gfx950 gfx1201")
    assert chosen_archs() == ["gfx90a", "gfx942", "gfx1100"]
    assert "cannot build for gfx950: error: no such target" in capsys.readouterr().err
    write_compiler(tmp_path / "bin/hipcc", unknown=" ".join(hip.ARCHS))
    assert chosen_archs() is None
    monkeypatch.setenv("FD_ROCM_ARCHS", "gfx950")
    with pytest.raises(SystemExit, match="cannot build for gfx950"):
        hip.choose_build()


def run_hook(project: Path, hook: str, archs: str) -> Path:
    """Calls the build back end as pip does, and returns the file that it made."""
    compiler = write_compiler(project.parent / "compiler")
    environment = os.environ | {"CXX": compiler, "HIPCXX": compiler, "FD_ROCM_ARCHS": archs}
    code = f"from setuptools import build_meta; print(build_meta.{hook}('dist'))"
    output = subprocess.check_output(
        [sys.executable, "-I", "-c", code], cwd=project, env=environment
    )
    return project / "dist" / output.decode().splitlines()[-1]


def libraries_in(path: Path) -> dict[str, str]:
    with zipfile.ZipFile(path) as wheel:
        return {n: wheel.read(n).decode() for n in wheel.namelist() if n.endswith(".so")}


@pytest.fixture
def project(tmp_path: Path) -> Path:
    """The project as unpacked from its sdist."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*venv*", "*.so")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    with tarfile.open(run_hook(checkout, "build_sdist", "")) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(tmp_path / "unpacked")
    return next((tmp_path / "unpacked").iterdir())


def test_a_wheel_holds_the_libraries_of_its_own_build(project: Path) -> None:
    path = run_hook(project, "build_wheel", "gfx942,gfx1100")
    built = libraries_in(path)
    assert set(built) == {OPS, GPU, PLUGIN}
    assert '--offload-arch=gfx942 --offload-arch=gfx1100 -DFD_ARCHS="gfx942 gfx1100"' in built[GPU]
    assert "amdhip64" not in "".join(built.values())
    for library, folders in {OPS: ["cpu", "ops"], GPU: ["gpu"], PLUGIN: ["device"]}.items():
        sources = {Path(word) for word in built[library].split() if word.endswith(".cc")}
        expected = {each for name in folders for each in ROOT.glob(f"custom_ops/{name}/*.cc")}
        assert {ROOT / each.relative_to(project.resolve()) for each in sources} == {
            each for each in expected if each.name != "abi_check.cc"
        }
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if not name.startswith("fastdeploy_rocm")]
    assert names == [PLUGIN]

    (staging,) = project.glob("build/bdist.*")
    shutil.copytree(next(project.glob("build/lib.*")), staging / "wheel")
    assert set(libraries_in(run_hook(project, "build_wheel", "none"))) == {OPS}


def test_an_editable_install_has_the_plugin_and_no_stale_kernels(project: Path) -> None:
    assert set(libraries_in(run_hook(project, "build_editable", "gfx942"))) == {PLUGIN}
    assert all((project / name).exists() for name in (OPS, GPU, PLUGIN))
    run_hook(project, "build_editable", "none")
    assert not (project / GPU).exists()
