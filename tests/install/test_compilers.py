"""The real build backend and cmake/cuda.cmake, on a tiny project, with faulty compilers."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CPP_COMPILERS = ("c++", "g++", "clang++")
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="nvcc is not on the PATH")

PROJECT = {
    "pyproject.toml": '[project]\nname = "small"\nversion = "1"',
    "kernel.cu": "__global__ void kernel() {}",
    "CMakeLists.txt": f"""
        cmake_minimum_required(VERSION 3.24)
        project(small CXX)
        include("{ROOT}/cmake/cuda.cmake")
        install(FILES pyproject.toml DESTINATION small)
        if(TARGET CUDA::cudart_static)
          add_library(kernel SHARED kernel.cu)
          install(TARGETS kernel DESTINATION small)
        endif()
    """,
}


def reporting(version):
    return f'[ "$1" = --version ] && echo "release {version}, V{version}" || exit 1'


# Each is an nvcc's script, and what an install that needs it must say.
FAULTS = {
    "too old": (reporting("11.5"), "is version 11.5, but must be 11.8 or later"),
    "new enough, but compiles nothing": (reporting("99.0"), "CMake Error"),
    "crashes": ("kill -SEGV $$", "does not report a version"),
}
FAILS_ON_OUR_KERNELS = f'case "$*" in *kernel.cu*) exit 1;; esac; exec {NVCC} "$@"'


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


class Machine:
    """Has no toolkit until one is added."""

    def __init__(self, folder):
        self.folder = folder
        for name, text in PROJECT.items():
            (folder / name).write_text(text)
        path = [entry for entry in os.get_exec_path() if not shutil.which("nvcc", path=entry)]
        self.environment = {
            "PATH": os.pathsep.join([str(folder / "first/bin"), *path]),
            "PYTHONPATH": str(ROOT / "build_support"),
            "CUDA_HOME": str(folder / "second"),
            "CUDAARCHS": "80-real",
        }

    def add_program(self, path, script):
        program = self.folder / path
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def add_nvcc(self, script, toolkit="first"):
        self.add_program(f"{toolkit}/bin/nvcc", script)

    def break_compilers(self, names):
        for name in names:
            self.add_program(f"first/bin/{name}", "exit 1")

    def add_driver(self, cuda):
        """Returns the environment that has it. With None it does not load, and hides a real one."""
        driver = self.folder / "libcuda.so.1"
        driver.touch()
        if cuda:
            source = f"int cuDriverGetVersion(int* v) {{ *v = {cuda}; return 0; }}"
            subprocess.run(
                ["cc", "-shared", "-xc", "-", "-o", driver], input=source.encode(), check=True
            )
        return {"LD_LIBRARY_PATH": str(self.folder)}

    def call(self, hook, before="", **environment):
        return subprocess.run(
            [sys.executable, "-c", f"{before}\nimport backend; print(backend.{hook})"],
            cwd=self.folder,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def builds_cuda(self, **environment):
        result = self.call("build_wheel('dist', {'build-dir': 'kept'})", **environment)
        assert result.returncode == 0, result.stdout
        (wheel,) = self.folder.glob("dist/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            return "small/libkernel.so" in archive.namelist()

    def refusal(self, **options):
        result = self.call("build_wheel('dist')", **options)
        assert result.returncode == 1
        assert "Traceback" not in result.stdout
        return " ".join(result.stdout.split())


@pytest.mark.parametrize(("script", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_bad_toolkit_stops_only_an_install_that_asked_for_cuda(machine, script, cause):
    machine.add_nvcc(script)
    assert not machine.builds_cuda()
    refusal = machine.refusal(ALIGNLOSS_CUDA="1")
    assert cause in refusal
    assert "CUDA was asked for, but the build failed with" in refusal


@needs_nvcc
def test_a_toolkit_that_fails_only_on_our_kernels_is_left_out(machine):
    machine.add_nvcc(FAILS_ON_OUR_KERNELS)
    assert not machine.builds_cuda()


@needs_nvcc
def test_the_next_toolkit_gets_its_turn(machine):
    machine.add_nvcc(reporting("12.4"))
    machine.add_nvcc(f'exec {NVCC} "$@"', "second")
    assert machine.builds_cuda()


def test_0_runs_no_toolkit(machine):
    machine.add_nvcc(f"touch '{machine.folder}/was run'")
    assert not machine.builds_cuda(ALIGNLOSS_CUDA="0")
    assert not (machine.folder / "was run").exists()


def test_refusals_name_their_cause(machine):
    assert "no nvcc was found" in machine.refusal(ALIGNLOSS_CUDA="1")
    assert "'absent' was not found" in machine.refusal(ALIGNLOSS_CUDA="1", CUDACXX="absent")
    assert "is 'maybe', but must be 1 or 0" in machine.refusal(ALIGNLOSS_CUDA="maybe")


@pytest.mark.parametrize(
    ("broken", "environment", "takes_zig"),
    [
        ((), {}, False),
        (("c++",), {}, False),
        (CPP_COMPILERS, {}, True),
        (CPP_COMPILERS, {"CXX": "mine"}, False),
        ((), {"ALIGNLOSS_TARGET": "x86_64-windows-gnu"}, True),
    ],
)
def test_when_zig_is_a_build_requirement(machine, broken, environment, takes_zig):
    machine.break_compilers(broken)
    result = machine.call("get_requires_for_build_wheel()", ALIGNLOSS_CUDA="1", **environment)
    assert result.returncode == 0, result.stdout
    assert ("ziglang" in result.stdout) == takes_zig
    assert ("cuda-toolkit[nvcc" in result.stdout) != takes_zig


@pytest.mark.parametrize(("environment", "chosen"), [({}, "cc"), ({"CC": "mine"}, "mine")])
def test_the_users_c_compiler_is_kept(machine, environment, chosen):
    show = "import backend, os; backend.base.build_wheel = lambda *_: os.environ['CC']"
    result = machine.call("build_wheel('dist')", before=show, **environment)
    assert result.stdout.splitlines()[-1] == chosen


def test_a_missing_compiler_or_header_is_named(machine):
    no_headers = "import sysconfig; sysconfig.get_path = lambda name: 'absent'"
    assert "installed without its headers" in machine.refusal(before=no_headers)
    machine.break_compilers(CPP_COMPILERS)
    assert "first install 'ziglang==" in machine.refusal()
    (machine.folder / "ziglang.py").touch()
    assert "CUDA was asked for, but nvcc needs g++" in machine.refusal(ALIGNLOSS_CUDA="1")
    assert "only the CPU will work, as nvcc needs g++" in machine.refusal(
        **machine.add_driver(13000)
    )


def test_a_driver_too_old_for_every_toolkit_is_told_what_would_work(machine):
    machine.add_nvcc(reporting("13.0"))
    result = machine.call("build_wheel('dist')", **machine.add_driver(12040))
    assert result.returncode == 0, result.stdout
    assert "driver runs CUDA 12 at most, and no toolkit for it was found" in result.stdout
    assert "install a CUDA 12 toolkit" in result.stdout
    assert "the build with" not in result.stdout


@needs_nvcc
def test_a_toolkit_that_was_asked_for_builds_but_says_that_the_driver_is_too_old(machine):
    machine.add_nvcc(f'exec {NVCC} "$@"')
    result = machine.call("build_wheel('dist')", ALIGNLOSS_CUDA="1", **machine.add_driver(10020))
    assert result.returncode == 0, result.stdout
    assert "driver runs CUDA 10 at most, and cannot run what" in result.stdout


@pytest.mark.parametrize(
    ("driver", "environment", "takes_nvcc"),
    [
        (None, {}, False),
        (None, {"ALIGNLOSS_CUDA": "1"}, True),
        (13000, {}, True),
        (12080, {}, False),
        (13000, {"ALIGNLOSS_CUDA": "0"}, False),
        (13000, {"CUDACXX": "nvcc"}, False),
    ],
)
def test_when_nvcc_is_a_build_requirement(machine, driver, environment, takes_nvcc):
    environment = environment | machine.add_driver(driver)
    result = machine.call("get_requires_for_build_wheel()", **environment)
    assert result.returncode == 0, result.stdout
    assert ("cuda-toolkit[nvcc" in result.stdout) == takes_nvcc
