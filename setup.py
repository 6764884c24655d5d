"""Builds the native modules with CMake and Ninja. The package also installs without them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path(__file__).resolve().parent / "csrc"
REQUIRE_CUDA = os.environ.get("CLKERNELS_REQUIRE_CUDA", "0") not in ("", "0")


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        # The CPU module comes first and alone, so that a broken CUDA toolkit cannot take it along.
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.unlink(missing_ok=True)
            try:
                built = self.build_module(extension.name.rpartition(".")[2])
            except (subprocess.CalledProcessError, OSError) as error:
                if REQUIRE_CUDA:
                    raise CompileError(
                        f"CLKERNELS_REQUIRE_CUDA is set, but {extension.name} did not build"
                    ) from error
                print(f"warning: {extension.name} was not built; plain torch will serve its ops")
            else:
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(built, destination)

    def build_module(self, target: str) -> Path:
        folder = Path(self.build_temp).resolve() / target
        cuda = "OFF" if target == "_cpu" else "ON"
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "out",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "CLKERNELS_CUDA": cuda,
        }
        # --fresh, because the cache names tools in pip's last temporary build environment.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(SOURCES), "-B", str(folder)]
        subprocess.run(configure + [f"-D{k}={v}" for k, v in settings.items()], check=True)
        subprocess.run(["cmake", "--build", str(folder), "--target", target], check=True)
        return next((folder / "out").glob(f"{target}.*"))


setup(
    ext_modules=[Extension(f"clkernels.{name}", [], optional=True) for name in ("_cpu", "_cuda")],
    cmdclass={"build_ext": CMakeBuild},
)
