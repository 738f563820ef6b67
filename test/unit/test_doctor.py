"""The doctor's checks, against stand-in programs and packages that behave as broken ones do."""

import os
import subprocess
import sys

import pytest
from harness.cluster import write_files
from harness.gpus import DRIVER_NOT_LOADED, StandInGpus

from trainlaunch.doctor import launcher, network, neuron, pytorch
from trainlaunch.doctor.system import System
from trainlaunch.hardware.machine import Machine

STUB_TEXT = "WRONG PACKAGE. Please install the package from Neuron Repository"
NO_LIBRARY = "echo 'error while loading shared libraries: libhwloc.so.15' >&2; exit 127"
NO_LIBPYTHON = "raise ImportError('libpython3.11.so.1.0: cannot open shared object file')"


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Run one check on a system of just `files`. Returns the worst level, and all the text."""

    def examine(check, files=None, env=None, timeout=60, **machine):
        write_files(tmp_path, files or {})
        monkeypatch.syspath_prepend(tmp_path / "site")
        environ = {"PATH": str(tmp_path / "bin"), "PYTHONPATH": str(tmp_path / "site")}
        findings = list(check(System(environ | (env or {}), Machine(**machine), tmp_path, timeout)))
        assert all(finding.remedy for finding in findings if finding.level != "ok")
        worst = max((f.level for f in findings), key=["ok", "warning", "error"].index)
        return worst, "\n".join(f"{finding.what} {finding.remedy}" for finding in findings)

    return examine


def program(name, body="", folder="bin"):
    return {f"{folder}/{name}": f"#!/bin/sh\n{body}\n"}


def package(name, version, code="", description=""):
    module = name.replace("-", "_")
    return {
        f"site/{module}/__init__.py": code,
        f"site/{module}-{version}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n\n{description}\n"
        ),
    }


def torch(cuda=None, nccl=False, distributed=True, kernel="return Mock()"):
    return {
        "site/torch/__init__.py": f"""
            from unittest.mock import Mock
            __version__, version = "2.9.0", Mock(cuda={cuda!r})
            def ones(size, device): {kernel}
        """,
        "site/torch/distributed/__init__.py": f"""
            is_available = is_gloo_available = lambda: {distributed}
            is_nccl_available, is_mpi_available = lambda: {nccl}, lambda: False
        """,
        "site/torch/distributed/run.py": "",
    }


def torch_for(build):
    return torch() | {"site/torch/version.py": f"__version__ = '2.9.0+{build}'"}


def broken_torch(code):
    return {"site/torch/__init__.py": code}


def stub(name):
    return package(name, "1.0", f"raise ImportError({STUB_TEXT!r})", STUB_TEXT)


def gpu(capability):
    """A CUDA 13 build of torch that fails on this GPU."""
    return torch("13.0", kernel="raise RuntimeError('no kernel image')") | {
        "site/torch/cuda.py": f"""
            get_device_name, get_device_capability = lambda: "Tesla V100", lambda: {capability}
            get_arch_list = lambda: ["sm_75", "sm_80", "compute_120"]
        """
    }


def mpirun(version):
    return program("mpirun", f"echo '{version}'")


NEURON_LS = program("neuron-ls", "echo 'driver mismatch'; exit 1", "opt/aws/neuron/bin")
NEURONX = package("torch-neuronx", "2.9.0.2") | NEURON_LS
BROKEN_NEURONX = package("torch-neuronx", "2.9.0.2", "raise OSError('no libnrt')") | NEURON_LS
NATIVE = package("torch-neuronx", "2.13.3.0.1") | NEURON_LS
NO_NRT = "raise ImportError('libnrt.so.1: cannot open shared object file')"
OLD_GLIBC = "raise ImportError('libm.so.6: version GLIBC_2.43 not found')"
NO_NUMPY = program("neuronx-cc", "echo 'ImportError: numpy.core'; exit 1")
OPEN_MPI = mpirun("mpirun (Open MPI) 5.0.3")
SSH_CLIENT = program("ssh", "exit 255") | program("ssh-keygen", "exit 1")
OLD_DRIVER = torch("13.0", kernel=r"raise RuntimeError('driver too old\nCompile with DSA')")
CASES = [
    (launcher.check, {}, {"env": {"TRAINLAUNCH_RUNER": "mpi"}}, "error", "TRAINLAUNCH_RUNER"),
    (launcher.check, {}, {"env": {"TRAINLAUNCH_VERSION": "1"}}, "warning", "TRAINLAUNCH_VERSION"),
    (pytorch.check, torch("13.0", nccl=True), {}, "ok", "2.9.0, with torchrun and gloo, nccl"),
    (pytorch.check, torch(distributed=False), {}, "warning", "USE_DISTRIBUTED"),
    (pytorch.check, broken_torch("import libcudnn"), {}, "error", "No module named 'libcudnn'"),
    (pytorch.check, broken_torch("import os; os.kill(os.getpid(), 9)"), {}, "error", "signal 9"),
    (pytorch.check, broken_torch("raise SystemExit"), {}, "error", "ended the interpreter"),
    (pytorch.check, broken_torch("while True: pass"), {"timeout": 0.1}, "error", "no answer"),
    (pytorch.check_gpus, torch("13.0"), {}, "ok", "no GPUs"),
    (pytorch.check_gpus, torch("13.0", nccl=True), {"gpus": 8}, "ok", "8 GPU(s), CUDA 13.0"),
    (pytorch.check_gpus, torch("13.0"), {"gpus": 8}, "warning", "without NCCL"),
    (pytorch.check_gpus, torch(), {"gpus": 1}, "warning", "without CUDA"),
    (pytorch.check_gpus, OLD_DRIVER, {"gpus": 1}, "error", "RuntimeError: driver too old"),
    (pytorch.check_gpus, {}, {"gpus": 2, "env": {"CUDA_VISIBLE_DEVICES": ""}}, "warning", "hides"),
    (
        pytorch.check_gpus,
        gpu((7, 0)),
        {"gpus": 1},
        "error",
        "no kernels for the Tesla V100 (sm_70)",
    ),
    (pytorch.check_gpus, gpu((8, 6)), {"gpus": 1}, "error", "RuntimeError: no kernel image"),
    (pytorch.check_xla, package("torch-xla", "2.9.0"), {}, "ok", "torch_xla 2.9.0"),
    (pytorch.check_xla, package("torch-xla", "2.9.0", NO_LIBPYTHON), {}, "error", "LD_LIBRARY"),
    (pytorch.check_xla, package("torch-xla", "2.1", "import _XLAC"), {}, "error", "same version"),
    (neuron.check, {}, {}, "ok", "no NeuronCores"),
    (neuron.check, stub("torch-neuronx"), {}, "error", "torch-neuronx is PyPI's placeholder"),
    (neuron.check, NEURONX | stub("neuronx-cc"), {}, "error", "'neuronx-cc>=2'"),
    (neuron.check, NEURONX, {}, "ok", "torch-neuronx 2.9.0.2"),
    (neuron.check, NEURONX, {"neuron_cores": 32}, "ok", "32 NeuronCores"),
    (neuron.check, {}, {"neuron_cores": 2}, "error", "not installed"),
    (neuron.check, BROKEN_NEURONX, {}, "warning", "no libnrt"),
    (neuron.check, BROKEN_NEURONX, {"neuron_cores": 2}, "error", "no libnrt"),
    (neuron.check, package("torch-neuronx", "2.9"), {}, "warning", "aws-neuronx-tools"),
    (neuron.check, NEURONX | {"dev/neuron0": ""}, {}, "error", "driver mismatch"),
    (neuron.check, NEURONX | package("torch-neuronx", "2.9.0.2", NO_NRT), {}, "error", "libnrt.so"),
    (neuron.check, NATIVE | package("neuronx-cc", "2.28"), {}, "ok", "(native TorchNeuron)"),
    (neuron.check, NATIVE, {}, "warning", "neuronx-cc is not installed"),
    (neuron.check, package("torch-neuronx", "2.13.3", OLD_GLIBC), {}, "error", "Ubuntu 26.04"),
    (neuron.check, package("torch-neuronx", "2.99.3", "1 / 0"), {}, "error", "torch is 2."),
    (neuron.check, package("neuronx-cc", "2.28") | NO_NUMPY, {}, "error", "numpy.core"),
    (
        network.check_efa,
        program("fi_info", "exit 61") | torch_for("cpu"),
        {},
        "ok",
        "no EFA devices",
    ),
    (
        network.check_efa,
        program("fi_info", "exit 61") | torch_for("cu130"),
        {},
        "warning",
        "uses TCP",
    ),
    (network.check_efa, {}, {"efa": 4}, "warning", "libfabric is missing"),
    (
        network.check_efa,
        program("fi_info", "echo No data; exit 61"),
        {"efa": 4},
        "warning",
        "No data",
    ),
    (network.check_efa, program("fi_info"), {"efa": 4, "gpus": 8}, "warning", "aws-ofi-nccl"),
    (network.check_efa, {}, {"env": {"FI_EFA_USE_DEVICE_RDMA": "1"}}, "warning", "g4dn"),
    (network.check_efa, {}, {"env": {"RDMAV_FORK_SAFE": "1"}}, "warning", "RDMAV_FORK_SAFE"),
    (network.check_mpi, {}, {}, "warning", "openmpi-bin"),
    (network.check_mpi, OPEN_MPI | package("mpi4py", "4"), {}, "warning", "mpi4py cannot load MPI"),
    (network.check_mpi, mpirun("HYDRA build details:"), {}, "warning", "HYDRA"),
    (network.check_mpi, mpirun("mpirun (Open MPI) 2.1.1"), {}, "warning", "2.1.1"),
    (network.check_mpi, program("mpirun", NO_LIBRARY), {}, "error", "libhwloc"),
    (network.check_mpi, {"bin/mpirun": "#!/no/such/shell"}, {}, "error", "No such file"),
    (network.check_ssh, SSH_CLIENT | program("sshd", "exit 1", "usr/sbin"), {}, "ok", "sshd"),
    (network.check_ssh, SSH_CLIENT, {}, "warning", "openssh-server"),
    (network.check_ssh, SSH_CLIENT | program("sshd", NO_LIBRARY), {}, "error", "libhwloc"),
]


@pytest.mark.parametrize(
    ("check", "files", "system", "level", "words"), CASES, ids=[case[-1] for case in CASES]
)
def test_finding(examine, check, files, system, level, words):
    worst, text = examine(check, files, **system)
    assert worst == level, text
    assert words in text


@pytest.mark.parametrize(
    ("compiler", "islpy", "level"),
    [
        ("2.27.5334.0", "2026.2.1", "error"),
        ("2.27.5334.0", "2026.1", "ok"),
        ("2.28", "2026.2", "ok"),
    ],
)
def test_an_islpy_that_is_newer_than_the_compiler(examine, compiler, islpy, level):
    worst, text = examine(neuron.check, package("neuronx-cc", compiler) | package("islpy", islpy))
    assert (worst, "islpy<2026.2" in text) == (level, level == "error")


@pytest.mark.parametrize(
    ("driver", "search_path", "words"),
    [
        ("535.183.01", "", "Put /usr/local/cuda/compat on"),
        ("590.48.01", "/lib:/usr/local/cuda/compat", "Take that off"),
        ("590.48.01", "", ""),
        ("535.183.01", "/usr/local/cuda/compat", ""),
    ],
)
def test_cuda_compat_is_only_for_an_older_driver(tmp_path, driver, search_path, words):
    banner = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun May 12\nGCC 11.4.0"
    compat = "usr/local/cuda/compat/libcuda.so"
    write_files(tmp_path, {"proc/driver/nvidia/version": banner, f"{compat}.580.95.05": ""})
    (tmp_path / f"{compat}.1").symlink_to("libcuda.so.580.95.05")
    remedy = pytorch.cuda_compat_remedy(
        System({"LD_LIBRARY_PATH": search_path}, Machine(), tmp_path)
    )
    assert words in remedy
    assert bool(remedy) == bool(words)


def doctor(folder, files):
    write_files(folder, files)
    env = {"PATH": str(folder / "bin"), "PYTHONPATH": str(folder / "site"), "HOME": str(folder)}
    command = [sys.executable, "-X", "importtime", "-m", "trainlaunch", "doctor"]
    return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)


def test_a_laptop_without_mpi_passes_and_is_left_as_it_was(tmp_path):
    done = doctor(tmp_path, torch() | {"torch/__init__.py": "raise ImportError('a checkout')"})
    assert done.returncode == 0, done.stdout
    assert "warning  mpi " in done.stdout
    assert "torch" not in {line.split()[-1] for line in done.stderr.splitlines()}
    assert sorted(os.listdir(tmp_path)) == ["site", "torch"]


def test_every_error_is_reported_and_fails_the_command(tmp_path):
    toolkit = package("sagemaker-training", "5.1", "import google.protobuf.gone")
    done = doctor(tmp_path, broken_torch("1 / 0") | stub("torch-neuronx") | toolkit)
    assert done.returncode == 1
    errors = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("error ")]
    assert errors == ["launcher", "torch", "neuron"]


def test_a_driver_that_fails_is_named(examine, tmp_path):
    gpus = StandInGpus(tmp_path / "driver")
    gpus.set_driver(DRIVER_NOT_LOADED)
    level, text = examine(pytorch.check_gpus, env=gpus.environ)
    assert (level, "jobs see no GPU: Driver Not Loaded" in text) == ("warning", True)


def test_a_driver_without_its_library_is_named(examine, tmp_path):
    files = program("nvidia-smi") | {"lib/libnvidia-ml.so.1": ""}
    level, text = examine(pytorch.check_gpus, files, {"LD_LIBRARY_PATH": str(tmp_path / "lib")})
    assert (level, "NVML Shared Library Not Found" in text) == ("warning", True)
