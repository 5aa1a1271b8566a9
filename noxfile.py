"""Builds one wheel, then installs and tests it in an environment per framework."""

import functools
import os
import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, "build_support")
from cpp_compiler import FROM_PYPI

nox.options.sessions = ["build", "lint", "tests", "sanitize"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

WHEELS = Path("build/wheel")
CMAKE_BUILD = Path("build/cmake").resolve()
WITH_TEST_BUILD = {"ALIGNLOSS_TEST_BUILD": str(CMAKE_BUILD)}

# Our declarations of cuDNN's functions are checked against it.
CUDNN = "nvidia-cudnn-cu13; sys_platform == 'linux'"
KERAS = "keras==3.16.0"
# The last release with no hook for a loss, which our drop-in reaches another way.
OLD_TRANSFORMERS = [
    *("transformers==4.57.*", "huggingface_hub<1", "tokenizers==0.22.*"),
    *("requests", "urllib3", "certifi", "charset_normalizer"),
]
# It has no zero_infinity, and its tensors have no __dlpack__.
OLD_PADDLE = ["paddlepaddle==2.6.2", "numpy<2", "astor", "decorator", "protobuf"]

TESTERS = ("pytest", "hypothesis", "psutil")
ON_WINDOWS = ["numpy", "torch", "paddle"]

# Each runs the folder of its name in tests/python.
FRAMEWORKS = {
    "numpy": ["numpy>=2", "matplotlib", "ml_dtypes", CUDNN],
    "mxnet": ["mxnet==1.9.1", "numpy==1.23.5"],
    "torch": [
        *("torch==2.13.0", "numpy>=2", "matplotlib", "scipy", "soundfile"),
        *("transformers", "accelerate", KERAS, "monotonic-alignment-search"),
        *("av", "chardet", "langcodes", "librosa", "num2words", "praatio", "pysubs2"),
    ],
    "jax": ["jax==0.10.2", "optax==0.2.9", "flatbuffers", KERAS],
    "tensorflow": ["tensorflow==2.22.0"],
    "paddle": ["paddlepaddle==3.3.1", "setuptools"],
    "mindspore": ["mindspore==2.10.0", "numpy==1.26.4"],
}
# torchaudio does not import beside the CPU-only PyTorch that the tests can use.
BENCHMARKED = FRAMEWORKS | {
    "numpy": ["numpy>=2", "ml_dtypes"],
    "torch": ["torch==2.14.1", "numpy>=2"],
}
MORE_BATCHES = ("odd", "single", "float16", "bfloat16")
BENCH_OPTIONS = {
    "paddle": ("--shapes", "paddleocr", "--batches", "plain"),
    "mindspore": ("--seconds", "3"),  # Its times jump severalfold, on both sides.
}


def install_wheel(session: nox.Session, *packages: str) -> None:
    session.install(*packages)
    session.install("--force-reinstall", "--no-deps", *map(str, WHEELS.glob("*.whl")))


@nox.session
def build(session: nox.Session) -> None:
    """The wheel and the C++ tests, with warnings as errors."""
    requirements = nox.project.load_toml("pyproject.toml")["build-system"]["requires"]
    session.install(*requirements, "cmake", "ninja", "pip>=23.1", "wheel")
    shutil.rmtree(WHEELS, ignore_errors=True)
    session.run(
        *("pip", "wheel", ".", "--no-deps", "--no-build-isolation", f"--wheel-dir={WHEELS}"),
        f"-Cbuild-dir={CMAKE_BUILD}",
        "-Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON",
        "-Ccmake.define.ALIGNLOSS_TESTS=ON",
        # Asked for, so that a kernel that does not compile fails the build.
        f"-Ccmake.define.ALIGNLOSS_CUDA={'ON' if shutil.which('nvcc') else 'OFF'}",
        env={"CUDACXX": "nvcc", "CUDAARCHS": os.environ.get("CUDAARCHS", "75-real;90-real")},
    )


def build_native(
    session: nox.Session, name: str, *options: str, targets: tuple[str, ...] = ("all",)
) -> str:
    """A build of the C++ alone, in the folder that it returns."""
    folder = f"build/{name}"
    session.install("cmake", "ninja")
    defaults = ("PYTHON=OFF", "CUDA=OFF", "TESTS=ON")
    flags = (
        "-GNinja",
        "-DCMAKE_CXX_FLAGS=-O1 -g1",
        *(f"-DALIGNLOSS_{x}" for x in defaults),
        *options,
    )
    session.run("cmake", "-S.", f"-B{folder}", *flags, silent=True)
    session.run(
        "cmake",
        "--build",
        folder,
        f"--parallel={os.cpu_count()}",
        "--target",
        *targets,
        silent=True,
    )
    return folder


def ctest(session: nox.Session, folder: str, *options: str) -> None:
    session.run("ctest", "--test-dir", folder, "--output-on-failure", "--no-tests=error", *options)


@nox.session
def sanitize(session: nox.Session) -> None:
    """The C++ tests as shipped, then under ASan and UBSan, then the pool under TSan."""
    checked = build_native(session, "address", "-DALIGNLOSS_SANITIZE=address,undefined")
    ctest(session, str(CMAKE_BUILD))
    ctest(session, checked)
    checked = build_native(session, "thread", "-DALIGNLOSS_SANITIZE=thread", targets=("threads",))
    ctest(session, checked, "-R", "^threads$")


@nox.session
def fuzz(session: nox.Session) -> None:
    """Ten minutes of libFuzzer on the C interface. Needs clang."""
    options = (
        "-DCMAKE_CXX_COMPILER=clang++",
        "-DCMAKE_C_COMPILER=clang",
        "-DALIGNLOSS_SANITIZE=fuzzer-no-link,address,undefined",
    )
    folder = build_native(session, "fuzz", *options, targets=("fuzz",))
    corpus = Path(folder, "corpus")
    corpus.mkdir(exist_ok=True)
    flags = (
        "-max_total_time=600",
        "-max_len=256",
        "-len_control=0",
        f"-artifact_prefix={folder}/",
        *session.posargs,
    )
    session.run(f"{folder}/tests/cpp/fuzz", corpus, *flags, external=True)


@nox.session
def arm(session: nox.Session) -> None:
    """The core's C++ tests on emulated aarch64. Needs g++-aarch64-linux-gnu and qemu-user."""
    toolchain = f"--toolchain={Path('ci/aarch64.cmake').resolve()}"
    folder = build_native(
        session,
        "arm",
        toolchain,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON",
        targets=("random_calls", "prefix_searches", "threads"),
    )
    ctest(session, folder, "-R", "(random_calls|prefix_searches)_baseline|threads")


@nox.session
def compilers(session: nox.Session) -> None:
    """The build backend's choice of a C++ compiler and a CUDA toolkit."""
    session.install("pytest", "scikit-build-core", "cmake", "ninja")
    session.run("pytest", "--noconftest", "tests/install", *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """The release's wheels and its sdist, in dist/."""
    requirements = nox.project.load_toml("pyproject.toml")["build-system"]["requires"]
    checkers = ("auditwheel", "patchelf", "twine", "abi3audit")
    session.install(*requirements, *FROM_PYPI, "cmake", "build", *checkers)
    session.run("ci/wheels", *session.posargs, external=True)


@nox.session(python=False)
@nox.parametrize("framework", ON_WINDOWS, ids=ON_WINDOWS)
def windows(session: nox.Session, framework: str) -> None:
    """One framework's tests under Wine, on the wheel in dist/."""
    in_wine = functools.partial(session.run, "ci/wine", framework, external=True)
    install = ("python", "-m", "pip", "install", "--quiet", "--no-compile")
    in_wine(*install, *TESTERS, *FRAMEWORKS[framework])
    in_wine(*install, "--force-reinstall", "--no-deps", "--no-index", "-f", "dist", "alignloss")
    in_wine("alignloss", "check")
    in_wine("pytest", f"tests/python/{framework}", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    session.install("ruff==0.17.8", "mypy==2.5.0", "clang-format==23.1.5", "nox")
    session.install("numpy>=2", "matplotlib", "torch==2.13.0", "types-tabulate")  # For their types.
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    sources = [
        path
        for folder in ("include", "src", "tests", "benchmarks")
        for path in Path(folder).rglob("*")
        if path.suffix in (".h", ".c", ".cc", ".cu", ".cuh")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources)


@nox.session
@nox.parametrize("framework", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def tests(session: nox.Session, framework: str) -> None:
    install_wheel(session, *TESTERS, *FRAMEWORKS[framework])
    files = (f"tests/python/{framework}", "tests/test_installed_frameworks.py")
    session.run("pytest", *files, *session.posargs, env=WITH_TEST_BUILD)
    if framework == "torch" and not session.posargs:
        old = str(Path(session.create_tmp()).resolve())
        session.install("--no-deps", "--no-compile", "--upgrade", "-t", old, *OLD_TRANSFORMERS)
        # The newer huggingface_hub names a pytest plugin that the older one lacks.
        settings = {"PYTHONPATH": old, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        session.run("pytest", "tests/python/torch/test_transformers.py", env=settings)
    if framework == "paddle" and not session.posargs:
        old = str(Path(session.create_tmp()).resolve())
        session.install("--no-deps", "--no-compile", "--upgrade", "-t", old, *OLD_PADDLE)
        session.run("pytest", "tests/python/paddle/test_paddle.py", env={"PYTHONPATH": old})


@nox.session
@nox.parametrize("framework", list(FRAMEWORKS), ids=list(FRAMEWORKS))
def bench(session: nox.Session, framework: str) -> None:
    install_wheel(session, *BENCHMARKED[framework])
    if framework == "torch":
        session.install("--no-deps", "torchaudio==2.11.0")
    run = ("python", "benchmarks/run.py", "--peers", framework)
    if session.posargs:
        session.run(*run, *session.posargs)
    elif framework == "numpy":
        session.run(*run, "--batches", "plain", "--threads", "1")
        session.run(*run, "--batches", "plain", env={"ALIGNLOSS_ISA": "baseline"})
        session.run(*run, "--batches", "plain", "ragged", "peaked", *MORE_BATCHES)
    else:
        session.run(*run, *BENCH_OPTIONS.get(framework, ()))


def install_toolkits(session: nox.Session) -> None:
    """ESPnet's and SpeechBrain's pins would clash with NeMo's, so their needs are listed here."""
    needs = (
        "typeguard==4.7.0",  # 4.8 refuses an assignment in ESPnet's own collate function.
        *("hyperpyyaml", "joblib", "sentencepiece", "soundfile", "librosa"),
        *("requests", "humanfriendly", "torch_complex", "configargparse", "kaldiio"),
        *("opt_einsum", "editdistance", "h5py", "six"),
    )
    install_wheel(
        session, "pytest", "hypothesis", *BENCHMARKED["torch"], "nemo_toolkit[asr]==3.0.0", *needs
    )
    session.install("--no-deps", "torchaudio==2.11.0", "espnet==202511", "speechbrain==1.1.2")


@nox.session
def toolkits(session: nox.Session) -> None:
    """The real classes and trainers of torchaudio, and of each toolkit that has a package."""
    install_toolkits(session)
    more = ("funasr==1.4.16", "matcha-tts==0.0.7.2", "piper-tts==1.8.0", "onnxruntime")
    session.install("--no-deps", "--no-compile", *more, "whisperx==3.8.6")
    session.install("nltk")
    session.run("pytest", "tests/python/toolkits", *session.posargs)
    if not session.posargs:
        old = str(Path(session.create_tmp()).resolve())
        older = ("speechbrain==1.0.3", "espnet==202412")
        session.install("--no-deps", "--no-compile", "--upgrade", "-t", old, *older)
        files = (f"tests/python/toolkits/test_{name}.py" for name in ("speechbrain", "espnet"))
        session.run("pytest", *files, "-k", "not the_command_trains", env={"PYTHONPATH": old})


@nox.session
def rehearse(session: nox.Session) -> None:
    """`ci/gpu`, with the shim in the GPU's place."""
    builders = ("scikit-build-core", "cython", "cmake", "ninja", "jaxlib==0.10.2")
    testers = (
        "pytest",
        "hypothesis",
        "ml_dtypes",
        "torch==2.13.0",
        "transformers",
        "jax==0.10.2",
        "optax==0.2.9",
    )
    session.install(*builders, *testers)
    session.run("ci/gpu", "--rehearse", external=True, env={"PYTHON": "python"})


@nox.session
def oldest_torch(session: nox.Session) -> None:
    install_wheel(session, "pytest", "hypothesis", "setuptools", "torch==2.4.1", "numpy>=2")
    names = ("ctc", "rnnt", "autograd", "graphs", "install", "fuse", "stand_ins", "linear_rnnt")
    files = (f"tests/python/torch/test_{name}.py" for name in names)
    session.run("pytest", *files, *session.posargs, env=WITH_TEST_BUILD)


def install_for_real_models(session: nox.Session, *packages: str) -> None:
    install_wheel(session, *BENCHMARKED["torch"], "librosa", "transformers", *packages)
    session.install("--no-deps", "torchaudio==2.11.0")


@nox.session
def bench_scale(session: nox.Session) -> None:
    """Best paths and long inputs: time and peak memory."""
    install_for_real_models(session, "monotonic-alignment-search")
    session.run("python", "benchmarks/long_inputs.py", *session.posargs)
    if not session.posargs:
        session.run("python", "benchmarks/best_paths.py")
        session.run("python", "benchmarks/many_targets.py")


@nox.session
def bench_toolkits(session: nox.Session) -> None:
    """Whole training steps, before and after a toolkit's one line."""
    install_toolkits(session)
    session.run("python", "benchmarks/toolkits.py", *session.posargs)
    if not session.posargs:
        session.run("python", "benchmarks/toolkit_joiners.py")
        for toolkit in ("espnet", "speechbrain"):
            session.run("python", "benchmarks/joint_decoding.py", toolkit)


@nox.session
def bench_steps(session: nox.Session) -> None:
    """Whole training steps, with the output layer: time and peak memory."""
    install_for_real_models(session, "matplotlib", "scikit-learn", "tqdm")
    session.run("python", "benchmarks/steps.py", *session.posargs)
    if not session.posargs:
        session.run("python", "benchmarks/learning.py")
        session.run("python", "benchmarks/precision.py")
        session.run("python", "benchmarks/tdt.py")
        session.run("python", "benchmarks/fuse_cost.py")
        session.run("python", "benchmarks/lattice_picture.py", "build/benchmarks/lattice.png")


@nox.session
def report(session: nox.Session) -> None:
    """The tables and pictures of docs/benchmarks.md, from the latest run of every benchmark."""
    session.install("matplotlib", "tabulate")
    session.run("python", "benchmarks/report.py")
    session.run("python", "benchmarks/charts.py", "docs/images")
    shutil.copy("build/benchmarks/lattice.png", "docs/images")


@nox.session
def docs(session: nox.Session) -> None:
    """The manual, in build/site. A dead link fails it."""
    session.install(
        "mkdocs==1.6.1", "mkdocs-material==9.7.*", "mkdocstrings-python", "ruff==0.17.8"
    )
    session.run(
        "mkdocs", *(session.posargs or ("build", "--strict")), env={"NO_MKDOCS_2_WARNING": "1"}
    )


@nox.session
def demo(session: nox.Session) -> None:
    install_wheel(session, *FRAMEWORKS["mxnet"], "matplotlib", "scikit-learn", "tqdm")
    session.run("python", "examples/read_digits.py", *session.posargs)


@nox.session
def demo_transducer(session: nox.Session) -> None:
    install_wheel(session, "torch==2.13.0", "matplotlib", "scikit-learn", "tqdm")
    session.run("python", "examples/transduce_digits.py", *session.posargs)
