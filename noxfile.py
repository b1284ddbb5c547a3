"""One session per backend. Each installs what it needs, and fails if its backend is missing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from build_support.environments import create_environment, install_conda_packages, install_python

# Sessions share environments, so build_support/environments.py creates them.
nox.options.default_venv_backend = "none"

DEFAULT_PYTHON = Path(".python-version").read_text().strip()
LATEST_PYTHON, PADDLE_PYTHON, OLDEST_PYTHON = "3.15", "3.13", "3.12"
TORCH = os.environ.get("SERVEOPS_TEST_TORCH", "torch==2.16.0")
# torch-npu requires the torch of its own version.
TORCH_NPU = os.environ.get("SERVEOPS_TEST_TORCH_NPU", "torch==2.14.0 torch-npu==2.14.0").split()
PADDLE = os.environ.get("SERVEOPS_TEST_PADDLE", "paddlepaddle==3.3.1")
TRANSFORMERS = "transformers==5.27.1"
SERVEOPS = "--editable=.[test]"
WITHOUT_DEPENDENCIES = ("--no-deps", "--only-binary=:all:")
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "OMP_NUM_THREADS": "1",
}

# Sessions share one build cache, so that each library is compiled once.
os.environ.setdefault("SERVEOPS_CACHE_DIR", str(Path(".nox/build-cache").absolute()))
# The simulated CANN toolkit checks that this host compiler flag does not reach its own compiler.
# CXXFLAGS is part of the cache key, so every session sets it.
os.environ.setdefault("CXXFLAGS", "-pipe")
# Packages are installed without bytecode, and many processes import them.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def create_torch_environment(session: nox.Session) -> str:
    provide_nvcc_for_gpu(session)
    requirements = (SERVEOPS, TORCH, TRANSFORMERS, "matplotlib")
    return create_environment(session, "torch", LATEST_PYTHON, *requirements)


def create_paddle_environment(session: nox.Session) -> str:
    return create_environment(session, "paddle", PADDLE_PYTHON, SERVEOPS, PADDLE)


def install_nvcc(session: nox.Session) -> None:
    """Sets CUDA_HOME to NVIDIA's wheels. They have their own environment, since torch pins them."""
    # The oldest CUDA 13, whose PTX every driver for CUDA 13 can compile.
    requirements = ("--editable=.[nvcc]", "cuda-toolkit==13.0.2")
    python = create_environment(session, "nvcc", OLDEST_PYTHON, *requirements)
    toolkit = f"lib/python{OLDEST_PYTHON}/site-packages/nvidia/cu13"
    session.env["CUDA_HOME"] = str(Path(python).parents[1] / toolkit)


def provide_nvcc_for_gpu(session: nox.Session) -> None:
    has_toolkit = os.environ.get("CUDA_HOME") or shutil.which("nvcc")
    if Path("/dev/nvidiactl").exists() and not has_toolkit:
        install_nvcc(session)


def run_pytest(session: nox.Session, python: str, *arguments: str) -> None:
    options = ("--quiet", "--numprocesses=2", "--durations=10")
    session.run(python, "-m", "pytest", *options, *arguments, *session.posargs)


def run_torch_tests(session: nox.Session, python: str) -> None:
    session.run(python, "-m", "serveops", "build", "torch")
    run_pytest(session, python, "tests/torch", "--ignore-glob=*past_2_31*")


def run_ascend_tests(session: nox.Session, python: str) -> None:
    simulator_command = (python, "-m", "tests.ascend.simulator")
    session.run(*simulator_command, "serveops", "build", "torch")
    options = ("--quiet", "--numprocesses=2", "--durations=10")
    session.run(*simulator_command, "pytest", *options, "tests/ascend", *session.posargs)
    if Path("/dev/davinci_manager").exists():
        run_pytest(session, python, "tests/ascend/device")


# Much of each session is serial, so `make test` runs these two tags concurrently.
FRAMEWORKS, OTHERS = ["frameworks"], ["others"]


@nox.session(name="lint", tags=OTHERS)
def run_linters(session: nox.Session) -> None:
    """Runs ruff, mypy and clang-format."""
    tools = ("ruff==0.17.9", "mypy==2.5.0", "clang-format==23.1.8", "--group=bootstrap")
    scripts = Path(create_environment(session, "lint", DEFAULT_PYTHON, SERVEOPS, *tools)).parent
    session.run(scripts / "ruff", "check")
    session.run(scripts / "ruff", "format", "--check")
    session.run(scripts / "mypy")
    patterns = ("*.h", "*.cpp", "*.cu", "*.cuh")
    sources = subprocess.check_output(["git", "ls-files", *patterns], text=True).splitlines()
    session.run(scripts / "clang-format", "--dry-run", "--Werror", *sources, log=False)


@nox.session(name="numpy", tags=OTHERS)
def run_numpy_session(session: nox.Session) -> None:
    """Tests the facade and the reference, with no framework installed."""
    run_pytest(session, create_environment(session, "numpy", LATEST_PYTHON, SERVEOPS), "tests/core")


@nox.session(name="torch", tags=FRAMEWORKS)
def run_torch_session(session: nox.Session) -> None:
    """Tests the CPU kernels, and the CUDA kernels too if there is a GPU."""
    run_torch_tests(session, create_torch_environment(session))


@nox.session(name="examples", tags=FRAMEWORKS)
def run_examples_session(session: nox.Session) -> None:
    """Tests the examples on a real model that is downloaded from the Hugging Face Hub."""
    run_pytest(session, create_torch_environment(session), "--dist=loadfile", "tests/examples")


@nox.session(name="paddle", tags=FRAMEWORKS)
def run_paddle_session(session: nox.Session) -> None:
    """Tests Paddle's eager mode, graphs and Predictor without torch, and on any GPU too."""
    python = create_paddle_environment(session)
    session.run(python, "-m", "serveops", "build", "paddle")
    run_pytest(session, python, "tests/paddle")


@nox.session(name="sanitizers", tags=FRAMEWORKS)
def run_sanitizers_session(session: nox.Session) -> None:
    """Tests the CPU library, checks and binding included, under ASan and UBSan."""
    python = create_torch_environment(session)
    session.env.update(
        CXX="g++",
        CXXFLAGS="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr "
        "-fno-sanitize-recover=all",
        SERVEOPS_TEST_DEVICES="cpu",
    )
    library = session.run(
        python, "-m", "serveops", "build", "torch", "--device=cpu", silent=True, stderr=None
    )
    if b"__asan_report" not in Path(str(library).strip()).read_bytes():
        session.error(f"{library} is not instrumented")
    # Python links neither runtime, and ASan must find libstdc++ to intercept a throw.
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    session.env.update(LD_PRELOAD=":".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
    tests = (
        "test_cases.py::test_eager_call_matches_reference",
        "test_inputs.py",
        "test_stress.py::test_fuzzed_call_matches_reference",
        "test_step_state.py",
    )
    run_pytest(session, python, *(f"tests/torch/ops/{test}" for test in tests))


@nox.session(name="cuda-compile", tags=FRAMEWORKS)
def run_cuda_compile_session(session: nox.Session) -> None:
    """Compiles all the CUDA code with each binding. Needs no GPU."""
    install_nvcc(session)
    for python, test in (
        (create_torch_environment(session), "tests/cuda_compile/test_torch.py"),
        (create_paddle_environment(session), "tests/cuda_compile/test_paddle.py"),
    ):
        run_pytest(session, python, "--numprocesses=0", test)


@nox.session(name="ascend", tags=OTHERS)
def run_ascend_session(session: nox.Session) -> None:
    """Tests the AscendC kernels under the real torch-npu: simulated, and on any NPU."""
    python = create_environment(session, "ascend", DEFAULT_PYTHON, SERVEOPS, *TORCH_NPU)
    run_ascend_tests(session, python)


def run_vllm_tests(session: nox.Session, version: str, *requirements: str) -> None:
    name, shared_requirements = f"vllm-{version}", "--requirement=tests/vllm/requirements.txt"
    python = create_environment(
        session, name, DEFAULT_PYTHON, SERVEOPS, shared_requirements, *requirements
    )
    create_environment(session, name, DEFAULT_PYTHON, *WITHOUT_DEPENDENCIES, f"vllm=={version}")
    session.env.update(VLLM_ENVIRONMENT, VLLM_TARGET_DEVICE="cpu")
    for directory in ("tests/vllm/cpu", "tests/vllm/engine"):
        run_pytest(session, python, "--numprocesses=0", directory)


@nox.session(name="vllm", tags=OTHERS)
def run_vllm_session(session: nox.Session) -> None:
    """Tests the plugin in whole engines of the latest vLLM, on the CPU."""
    run_vllm_tests(session, "0.36.0", TRANSFORMERS)


@nox.session(name="older-vllm", default=False)
def run_older_vllm_session(session: nox.Session) -> None:
    """Tests the plugin in the oldest supported vLLM."""
    run_vllm_tests(session, "0.35.0", "transformers<5.26", "orjson")


def run_vllm_ascend_tests(
    session: nox.Session, python: str, version: str, transformers_version: str, runner: str
) -> None:
    """Tests the plugin in vllm-ascend `version`, on the simulated NPU.

    Each release has its own directory, so releases share an environment and its kernels.
    """
    directory = Path(python).parents[1] / f"release-{version}"
    uv = (sys.executable, "-m", "uv", "--quiet")
    install_command = (*uv, "pip", "install", f"--python={python}", f"--target={directory}")
    engine_requirements = (f"vllm-ascend=={version}", f"vllm=={version.removesuffix('rc1')}")
    # vllm-ascend has wheels only up to Python 3.12. The tests load no compiled code from them.
    session.run(
        *install_command, "--python-version=3.12", *WITHOUT_DEPENDENCIES, *engine_requirements
    )
    session.run(*install_command, f"transformers=={transformers_version}")
    # vllm-ascend writes a settings file under HOME.
    variables = {**VLLM_ENVIRONMENT, "PYTHONPATH": str(directory), "HOME": str(directory)}
    pytest_arguments = ("-m", "tests.ascend.simulator", "pytest", "--quiet", "--durations=10")
    other_runner = {"v1": "v2", "v2": "v1"}[runner]
    tests = ("tests/vllm/ascend", f"--ignore=tests/vllm/ascend/test_{other_runner}_sampler.py")
    session.run(python, *pytest_arguments, *tests, *session.posargs, env=variables)


@nox.session(name="vllm-ascend", tags=OTHERS)
def run_vllm_ascend_session(session: nox.Session) -> None:
    """Tests the plugin in the real classes of each vllm-ascend release, on the simulated NPU."""
    requirements = (SERVEOPS, "--requirement=tests/vllm/ascend/requirements.txt")
    python = create_environment(session, "vllm-ascend-v1", OLDEST_PYTHON, *requirements)
    # torch-npu 2.10 requires the +cpu build of torch, which is not on PyPI.
    requirements_2_10 = (*WITHOUT_DEPENDENCIES, "torch-npu==2.10.0.post4", "xgrammar==0.2.9")
    create_environment(session, "vllm-ascend-v1", OLDEST_PYTHON, *requirements_2_10)
    run_vllm_ascend_tests(session, python, "0.23.0", "5.5.4", "v1")
    run_vllm_ascend_tests(session, python, "0.26.0rc1", "5.14.1", "v1")

    # This release pins a development build of torch-npu. With 2.14, it shares `ascend`'s kernels.
    requirements = (SERVEOPS, "--requirement=tests/vllm/requirements.txt")
    extra_requirements = ("torch-npu==2.14.0", "torchvision==0.29.2", "orjson", "pandas")
    python = create_environment(
        session, "vllm-ascend-v2", DEFAULT_PYTHON, *requirements, *extra_requirements
    )
    run_vllm_ascend_tests(session, python, "0.35.0rc1", "5.19.0", "v2")


@nox.session(name="sglang", tags=OTHERS)
def run_sglang_session(session: nox.Session) -> None:
    """Tests the plugin in the real SGLang on the CPU, whole engines included."""
    version = "3.13"  # The newest Python for which SGLang has a wheel.
    requirements = "--requirement=tests/sglang/requirements.txt"
    python = create_environment(session, "sglang", version, SERVEOPS, requirements)
    create_environment(session, "sglang", version, "--no-deps", "sglang==1.0.1")
    run_pytest(session, python, "--numprocesses=0", "tests/sglang")


@nox.session(name="install", tags=OTHERS)
def run_install_session(session: nox.Session) -> None:
    """Installs a wheel, an sdist, a git URL and the setup scripts, each in a clean environment."""
    provide_nvcc_for_gpu(session)
    # One wheel must serve both frameworks, so all the environments have Paddle's Python.
    python = create_environment(session, "install", PADDLE_PYTHON, "pytest", "pytest-xdist", "uv")
    session.env.update(SERVEOPS_TEST_TORCH=TORCH, SERVEOPS_TEST_PADDLE=PADDLE)
    run_pytest(session, python, "--numprocesses=0", "tests/install")


@nox.session(name="cuda", default=False)
def run_cuda_session(session: nox.Session) -> None:
    """Runs every test that needs a GPU, compute-sanitizer included."""
    create_torch_environment(session)
    session.run("tests/gpu.sh", *session.posargs)


@nox.session(name="older-torch", default=False)
@nox.parametrize("version", ["2.10.0", "2.11.0"], ids=["2.10", "2.11"])
def run_older_torch_session(session: nox.Session, version: str) -> None:
    """Runs the torch tests on torch `version` and the oldest Python.

    torch.compile traces fewer Python constructs in these releases.
    """
    requirements = (SERVEOPS, f"torch=={version}", TRANSFORMERS, "matplotlib")
    python = create_environment(session, f"torch-{version}", OLDEST_PYTHON, *requirements)
    run_torch_tests(session, python)


@nox.session(name="latest-torch-npu", default=False)
def run_latest_torch_npu_session(session: nox.Session) -> None:
    """Runs the `ascend` session on torch-npu 2.15, which has no wheel for DEFAULT_PYTHON."""
    requirements = (SERVEOPS, "torch==2.15.0", "torch-npu==2.15.0.post1")
    run_ascend_tests(session, create_environment(session, "ascend", OLDEST_PYTHON, *requirements))


@nox.session(name="oldest-python", default=False)
def run_oldest_python_session(session: nox.Session) -> None:
    """Runs the `numpy` session on the oldest Python."""
    run_pytest(session, create_environment(session, "numpy", OLDEST_PYTHON, SERVEOPS), "tests/core")


@nox.session(name="oldest-nvcc", default=False)
def run_oldest_nvcc_session(session: nox.Session) -> None:
    """Compiles the CUDA code with nvcc 12.0, for a GPU with clusters and for one without."""
    packages = ("cuda-version=12.0", "cuda-nvcc-impl", "cuda-cudart-static", "cuda-cccl")
    toolkit = install_conda_packages("nvcc-12.0", *packages)
    python = create_torch_environment(session)
    session.env.update(CUDA_HOME=str(toolkit), SERVEOPS_CUDA_ARCHS="7.5 9.0")
    run_pytest(session, python, "--numprocesses=0", "tests/cuda_compile/test_torch.py")


@nox.session(name="build-wheel", default=False)
def build_wheel(session: nox.Session) -> None:
    """Writes the wheel that needs no compiler to dist/."""
    install_nvcc(session)
    # These versions decide which glibc and libstdc++ the wheel needs.
    toolchain = install_conda_packages("gcc-12", "gxx_impl_linux-64=12", "sysroot_linux-64=2.28")
    compiler = str(toolchain / "bin" / "x86_64-conda-linux-gnu-g++")
    tools = ("auditwheel==6.8.2", "patchelf==0.19.3.0", "uv")
    python = create_environment(session, "build-wheel", OLDEST_PYTHON, "--editable=.", *tools)
    # A separate cache, since these bindings have the names of source builds but not their kernels.
    cache_directory = str(Path(".nox/wheel/cache").absolute())
    session.env.update(
        CXX=compiler,
        CUDAHOSTCXX=compiler,
        CXXFLAGS="",
        LDFLAGS="-s",
        SERVEOPS_CACHE_DIR=cache_directory,
    )
    session.run(python, "-m", "build_support.prebuilt_wheel")


@nox.session(name="wheel", default=False)
def run_wheel_session(session: nox.Session) -> None:
    """Tests the wheel in dist/ with no compiler, on every framework release that it covers."""
    versions = (OLDEST_PYTHON, PADDLE_PYTHON, LATEST_PYTHON)
    session.env["SERVEOPS_TEST_PYTHONS"] = os.pathsep.join(map(install_python, versions))
    python = create_environment(session, "install", PADDLE_PYTHON, "pytest", "pytest-xdist", "uv")
    run_pytest(session, python, "--numprocesses=0", "tests/wheel")


@nox.session(name="release", default=False)
def run_release_session(session: nox.Session) -> None:
    """Tests other tool versions, the wheel, all install routes, long fuzzing and `vllm serve`."""
    session.run(install_conda_packages("actionlint", "actionlint") / "bin" / "actionlint")
    version_sessions = ("oldest-python", "older-torch", "latest-torch-npu", "oldest-nvcc")
    session.run(sys.executable, "-m", "nox", "--session", *version_sessions)
    session.run(sys.executable, "-m", "nox", "--session", "build-wheel", "wheel")
    session.env.update(SERVEOPS_TEST_RELEASE="1", SERVEOPS_FUZZ_CASES="100000")
    session.run(
        sys.executable, "-m", "nox", "--session", "sanitizers", "install", "vllm", "older-vllm"
    )


@nox.session(name="demo", default=False)
def run_demo(session: nox.Session) -> None:
    """Runs one multimodal serving step on the best device of this machine."""
    provide_nvcc_for_gpu(session)
    python = create_environment(session, "demo", LATEST_PYTHON, "--editable=.", TORCH)
    session.run(python, "-m", "serveops", "demo")
