"""Hands the native libraries of scripts/fd_build to setuptools."""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))

from fd_build import hip, libraries

OPS = "fastdeploy_rocm.model_executor.ops.libfd_ops"
GPU_KERNELS = "fastdeploy_rocm.model_executor.ops.libfd_gpu"
# Paddle loads the libraries in this folder of site-packages when it is imported.
PLUGIN = "paddle_custom_device.libfd_rocm"


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        wanted = {}
        if choice := hip.choose_build():
            # First, because it takes longest.
            wanted = {GPU_KERNELS: libraries.gpu_kernels(*choice), PLUGIN: libraries.plugin()}
        else:
            # The plugin alone would make Paddle default to a GPU on which no op runs.
            self.drop(GPU_KERNELS)
            self.drop(PLUGIN)
        wanted[OPS] = libraries.ops()
        built = {self.path_under(self.build_lib, name): each for name, each in wanted.items()}
        libraries.build(built, Path(self.build_temp))

        if self.inplace:
            for name in wanted:
                self.copy_under(".", name)
        if self.editable_mode and choice:
            # Paddle does not look along sys.path, so even an editable install needs a real file.
            # By now setuptools has pointed this command at the editable wheel's contents.
            install = self.distribution.get_command_obj("install")
            self.copy_under(str(install.install_platlib), PLUGIN)

    def drop(self, name: str) -> None:
        """An earlier build's library would be shipped, and need not match today's ops."""
        self.extensions = [each for each in self.extensions if each.name != name]
        for root in [self.build_lib, "."] if self.inplace else [self.build_lib]:
            self.path_under(root, name).unlink(missing_ok=True)

    def path_under(self, root: str, name: str) -> Path:
        return Path(root, self.get_ext_filename(name))

    def copy_under(self, root: str, name: str) -> None:
        target = self.path_under(root, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Writing over a library would crash the processes that have it loaded.
        target.unlink(missing_ok=True)
        shutil.copy(self.path_under(self.build_lib, name), target)


class PlatformWheel(bdist_wheel):
    """The libraries do not use Python's C API, so one wheel serves every Python version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]

    def run(self) -> None:
        # Whatever an interrupted build left here would go into the wheel.
        shutil.rmtree(str(self.bdist_dir), ignore_errors=True)
        super().run()


if __name__ == "__main__":
    setup(
        ext_modules=[Extension(name, sources=[]) for name in (OPS, GPU_KERNELS, PLUGIN)],
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": PlatformWheel},
    )
