"""The doctor's checks of Neuron's compiler and of the EFA plugins, on real ELF files from gcc."""

import subprocess

import pytest
from harness.cluster import write_files

from trainlaunch.doctor import network, neuron
from trainlaunch.doctor.system import System
from trainlaunch.hardware.machine import Machine

pytestmark = pytest.mark.needs_programs("gcc", "ldd")

USUAL = "opt/amazon/ofi-nccl/lib"
PLUGIN = f"{USUAL}/libnccl-net.so"
BANNER = 'const char *banner = "Initializing aws-ofi-nccl git-1a2b3c4";'
# No machine has libraries of these versions.
FABRIC, ARCHIVE, DRIVER = "libfabric.so.99", "libarchive.so.99", "libcuda.so.99"
COMPILER = "site/neuronxcc/starfish"


class Image:
    """A folder that stands for the root. The loader searches its `lib` and the plugin's folder."""

    def __init__(self, root):
        self.root = root
        self.environ = {"LD_LIBRARY_PATH": f"{root}/lib:{root}/{USUAL}"}

    def build(self, name, source="", links=(), flags=()):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        kind = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}"] if ".so" in name else []
        linking = ["-Wl,--no-as-needed,--allow-shlib-undefined", *(self.root / n for n in links)]
        command = ["gcc", *kind, *flags, "-o", path, *linking, "-x", "c", "-"]
        subprocess.run(command, input=source.encode(), check=True)
        return name

    def remove(self, *names):
        for name in names:
            (self.root / name).unlink()

    def problems(self, check, **machine):
        self.findings = list(check(System(self.environ, Machine(**machine), self.root)))
        return [f"{f.level}: {f.what} {f.remedy}" for f in self.findings if f.level != "ok"]


@pytest.fixture
def image(tmp_path, monkeypatch):
    write_files(tmp_path, {"site/neuronxcc/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "site")
    return Image(tmp_path)


def add_compiler(image, main="int main() { return 1; }", links=(), flags=()):
    metadata = "Name: neuronx-cc\nVersion: 2.24"
    write_files(image.root, {"site/neuronx_cc-2.24.dist-info/METADATA": metadata})
    image.build(f"{COMPILER}/bin/walrus_driver", main, links, flags)


def test_all_that_the_compiler_lacks_is_named_however_deep(image):
    archive, other = image.build(f"lib/{ARCHIVE}"), image.build("lib/libother.so.2")
    add_compiler(image, links=[image.build(f"{COMPILER}/lib/libwalrus.so", links=[archive]), other])
    assert image.problems(neuron.check) == []
    assert image.findings[-1].what == "neuronx-cc 2.24, whose libraries load"
    image.remove(archive, other)
    (problem,) = image.problems(neuron.check)
    assert problem.startswith("error: neuronx-cc 2.24 cannot compile: its walrus_driver lacks")
    for words in (ARCHIVE, "libarchive13", "the package that has libother.so.2"):
        assert words in problem
    assert "libwalrus" not in problem


def test_a_compiler_that_needs_another_processor(image):
    add_compiler(image, "#include <signal.h>\nint main() { return raise(SIGILL); }")
    (problem,) = image.problems(neuron.check)
    assert "Illegal instruction" in problem


def test_a_compiler_that_needs_a_newer_system(image):
    def system_library(version):
        (image.root / "versions").write_text(f"{version} {{ global: f; }};")
        flags = [f"-Wl,--version-script={image.root}/versions"]
        return image.build("lib/libbase.so.6", "int f() { return 0; }", flags=flags)

    add_compiler(image, "int f(); int main() { return f(); }", [system_library("BASE_2")])
    system_library("BASE_1")
    (problem,) = image.problems(neuron.check)
    assert "version `BASE_2' not found" in problem


def test_the_plugin_is_loaded_with_no_device_there(image):
    rdma = image.build("lib/libefa.so.99")
    image.build(PLUGIN, BANNER, [image.build(f"lib/{FABRIC}", links=[rdma])])
    assert image.problems(network.check_efa) == []
    assert image.findings[-1].what == f"aws-ofi-nccl git-1a2b3c4 ({image.root / PLUGIN})"
    image.remove(rdma)
    (problem,) = image.problems(network.check_efa)
    assert "cannot load, so NCCL uses TCP between hosts: it lacks libefa.so.99." in problem
    image.remove(f"lib/{FABRIC}")
    (problem,) = image.problems(network.check_efa)
    assert f"lacks {FABRIC}. Install libfabric with AWS's EFA installer" in problem


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("int fi_newer(); int f() { return fi_newer(); }", "undefined symbol: fi_newer"),
        ("__attribute__((constructor)) void f() { __builtin_trap(); }", "died of signal"),
    ],
)
def test_a_plugin_with_all_its_libraries_may_still_not_load(image, source, words):
    image.build(PLUGIN, BANNER + source)
    (problem,) = image.problems(network.check_efa)
    assert words in problem


def test_the_driver_may_be_absent_from_a_build_and_torch_brings_cudas_runtime(image):
    driver = image.build(f"lib/{DRIVER}")
    runtime = image.build("site/nvidia/cu99/lib/libcudart.so.99")
    image.build(PLUGIN, BANNER, [driver, runtime])
    assert image.problems(network.check_efa, gpus=8) == []
    image.remove(driver)
    assert image.problems(network.check_efa) == []
    (problem,) = image.problems(network.check_efa, gpus=8)
    assert f"lacks {DRIVER}." in problem


def test_the_runtime_that_the_plugin_opens_later(image):
    image.build(PLUGIN, BANNER + 'const char *later = "libcudart.so";')
    write_files(image.root, {"lib/libcudart.so": "not a library, and ahead of any real one"})
    (problem,) = image.problems(network.check_efa)
    assert "opens libcudart.so, which cannot be loaded" in problem
    image.build("lib/libcudart.so")
    assert image.problems(network.check_efa) == []


@pytest.mark.parametrize(
    ("library", "chosen", "words"),
    [
        (f"{USUAL}/libnccl-net-ofi.so", None, "set NCCL_NET_PLUGIN=ofi."),
        (f"{USUAL}/libnccl-net-ofi.so", "ofi", None),
        (f"{USUAL}/libnccl-net-ofi.so", "libnccl-net-ofi.so", None),
        (f"{USUAL}/libnccl-net-ofi.so", "aws-ofi", "NCCL_NET_PLUGIN=aws-ofi does not lead to"),
        ("elsewhere/libnccl-net-ofi.so", "ROOT/elsewhere/libnccl-net-ofi.so", None),
        ("opt/amazon/aws-ofi-nccl/lib/libnccl-net-aws-ofi.so", None, "=aws-ofi and put ROOT/opt/"),
        ("opt/conda/lib/libnccl-net-aws-ofi.so", None, "Put ROOT/opt/conda/lib on LD_LIBRARY_PATH"),
    ],
)
def test_a_plugin_that_nccl_would_not_find(image, library, chosen, words):
    image.build(library, BANNER)
    if chosen:
        image.environ["NCCL_NET_PLUGIN"] = chosen.replace("ROOT", str(image.root))
    problems = [text.replace(str(image.root), "ROOT") for text in image.problems(network.check_efa)]
    assert [words in problem for problem in problems] == [True] * bool(words), problems


def test_libfabric_without_the_plugin_is_noticed_in_the_build_of_a_cuda_image(image):
    files = {"opt/amazon/efa/bin/fi_info": "#!/bin/sh", "site/torch/__init__.py": ""}
    write_files(image.root, files | {"site/torch/version.py": "__version__ = '2.13.0+cu130'"})
    (problem,) = image.problems(network.check_efa)
    assert "aws-ofi-nccl is missing" in problem
    assert "--disable-ngc" in problem


def test_neurons_own_libraries(image):
    fabric, folder = image.build(f"lib/{FABRIC}"), "opt/aws/neuron/lib"
    runtime = image.build(f"{folder}/libnrt.so.1")
    for name in ("libnccom.so", "libnccom-net.so"):
        image.build(f"{folder}/{name}", links=[runtime, fabric])
    assert image.problems(network.check_efa) + image.problems(neuron.check) == []
    image.remove(fabric)
    plugin, collectives = image.problems(network.check_efa) + image.problems(neuron.check)
    assert f"Trainium jobs cannot span hosts: it lacks {FABRIC}." in plugin
    assert f"libnccom.so lacks {FABRIC}." in collectives
