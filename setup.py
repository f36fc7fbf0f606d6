"""Builds the native modules: one per CPU instruction set, and one for CUDA when nvcc is found.

In each folder of csrc/, `cpu*.cpp` is compiled once per instruction set, `*.cu` by nvcc, and any other
`*.cpp` once for all CPU modules. docs/install.md lists the environment variables.
"""

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

BINDING = Path("csrc/common/module.cpp")
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
USER_FLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
LANGUAGE = ["-std=c++17", "-O3", "-Icsrc"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-strict-aliasing", "-Wall", "-Wno-psabi"]
SHARED = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"),
    ]

# Turing, Ampere and Ada, Hopper, and the two kinds of Blackwell.
CUDA_ARCHITECTURES = ["75", "80", "90", "100", "120"]
# pip adds this to its build environment. CUDA 13 is the first release whose nvcc is on PyPI.
NVCC_PACKAGES = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"
NVCC_FROM_PYPI = os.environ.get("GEOMOPS_CUDA") == "pypi"


@functools.cache
def compiler_macros(*flags: str) -> set[str]:
    check_installed(COMPILER[0])
    command = [*COMPILER, *flags, "-dM", "-E", "-x", "c++", os.devnull]
    return set(subprocess.run(command, capture_output=True, text=True).stdout.split())


def thread_flags() -> list[str]:
    """GCC on Linux shares torch's OpenMP runtime. A second runtime beside it would compete, or abort on macOS."""
    shares_runtime = sys.platform == "linux" and "__clang__" not in compiler_macros()
    return ["-fopenmp"] if shares_runtime and os.environ.get("GEOMOPS_OPENMP") != "0" else ["-pthread"]


def native_instruction_set() -> str:
    """The fastest that this machine runs. A compiler defines __AVX2__ where it may use -mavx2, and so on."""
    macros = compiler_macros("-march=native")
    return [
        name
        for name, flags in INSTRUCTION_SETS.items()
        if all(f"__{flag.removeprefix('-m').upper()}__" in macros for flag in flags)
    ][-1]


def wanted_modules() -> list[str]:
    names = os.environ.get("GEOMOPS_MODULES", "").split() or [*INSTRUCTION_SETS, "cuda?"]
    aliases = {"native": native_instruction_set, "cuda?": lambda: NVCC and "cuda"}
    return list(dict.fromkeys(filter(None, (aliases[name]() if name in aliases else name for name in names))))


def find_nvcc() -> str | None:
    if os.environ.get("GEOMOPS_CUDA") == "0":
        return None
    if NVCC_FROM_PYPI:
        return shutil.which("nvcc", path=os.pathsep.join(f"{folder}/nvidia/cu13/bin" for folder in sys.path))
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = [str(home), os.environ.get("PATH", "")]
    return shutil.which("nvcc", path=os.pathsep.join(folders if "CUDA_HOME" in os.environ else folders[::-1]))


NVCC = find_nvcc()


def cuda_targets() -> list[str]:
    binaries = os.environ.get("GEOMOPS_CUDA_ARCHS", "").split()
    if not binaries:
        known = subprocess.run([str(NVCC), "--list-gpu-code"], capture_output=True, text=True).stdout.split()
        binaries = [a for a in CUDA_ARCHITECTURES if f"sm_{a}" in known]
    # The driver compiles the PTX for any card that has no binary.
    return [
        *(f"-gencode=arch=compute_{a},code=sm_{a}" for a in binaries),
        "-gencode=arch=compute_75,code=compute_75",
        *(["-Xfatbin=-compress-all"] if len(binaries) > 1 else []),  # To about a quarter of the size.
    ]


def sources(pattern: str) -> list[Path]:
    unwanted = os.environ.get("GEOMOPS_WITHOUT", "").split()
    found = sorted(set(Path("csrc").rglob(pattern)) - {BINDING})
    return [path for path in found if not any(word in str(path) for word in unwanted)]


def compile_commands(module: str) -> list[list[str]]:
    """One command per object of the module, each ending in its source file."""
    host = [*COMPILER, *LANGUAGE, *HOST, *USER_FLAGS]
    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    commands = [[*host, "-O2", *headers, f"-DGEOMOPS_MODULE=_{module}", str(BINDING)]]
    if module == "cuda":
        nvcc = [str(NVCC), *LANGUAGE, *cuda_targets(), "--expt-relaxed-constexpr", "--extended-lambda"]
        nvcc += ["-lineinfo", "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing"]
        return commands + [[*nvcc, str(source)] for source in sources("*.cu")]
    for source in sources("*.cpp"):
        vector = [*INSTRUCTION_SETS[module], "-ffp-contract=fast"] if source.name.startswith("cpu") else []
        commands.append([*host, *thread_flags(), *vector, str(source)])
    return commands


@functools.cache
def compiler_identity(compiler: str) -> str:
    """The same nvcc lies at other paths on other machines, and a carried build should still be reused."""
    if compiler != NVCC:
        return compiler
    return subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout


def digest_of_inputs(rule: Path) -> str:
    """Of the files that a compiler's make rule lists. Their contents count, since a copy loses their times."""
    names = shlex.split(rule.read_text().replace("\\\n", " ").split(":", 1)[1])
    paths = [Path(name) for name in names if not os.path.isabs(name)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.exists())).hexdigest()


def check_installed(compiler: str) -> None:
    if shutil.which(compiler) is None:
        raise CompileError(
            f"geomops needs a C++17 compiler, and {compiler!r} was not found. Install one "
            "(Debian, Ubuntu: apt install g++; macOS: xcode-select --install) or set CXX to its path."
        )


def run(command: list[str]) -> None:
    if subprocess.run(command).returncode:
        hint = " Set GEOMOPS_CUDA=0 to build without the CUDA module." if command[0] == NVCC else ""
        raise CompileError(f"This command failed: {shlex.join(command)}.{hint}")


class BuildNative(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        self.build_temp = "build/objects"  # Only the binding depends on the Python version.

    def object_path(self, command: list[str]) -> Path:
        """Named after the command, so that changed flags rebuild it and modules share equal objects."""
        source = Path(command[-1])
        digest = hashlib.sha256(
            shlex.join([compiler_identity(command[0]), *command[1:]]).encode()
        ).hexdigest()[:10]
        return Path(self.build_temp, f"{source.parent.name}-{source.stem}-{digest}.o")

    def compile_object(self, command: list[str]) -> None:
        target = self.object_path(command)
        rule, stamp = target.with_suffix(".d"), target.with_suffix(".inputs")
        if target.exists() and stamp.exists() and stamp.read_text() == digest_of_inputs(rule):
            return
        print("compiling", target.name, flush=True)
        stamp.unlink(missing_ok=True)
        run([*command, "-c", "-MMD", "-MF", str(rule), "-o", str(target)])
        stamp.write_text(digest_of_inputs(rule))

    def link_module(self, extension: Extension, commands: list[list[str]]) -> None:
        objects = [self.object_path(command) for command in commands]
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if extension.name.endswith("cuda"):
            linker = [str(NVCC), "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]
            if NVCC_FROM_PYPI:
                linker.append(f"-L{Path(str(NVCC)).parents[1] / 'lib'}")  # That nvcc looks in lib64.
        else:
            linker = [*COMPILER, *SHARED, *thread_flags(), *USER_FLAGS]
        run([*linker, *map(str, objects), "-o", str(target)])

    def build_extensions(self) -> None:
        if NVCC_FROM_PYPI and not NVCC:
            raise CompileError(f"Without pip's build isolation, first run: pip install '{NVCC_PACKAGES}'")
        if "cuda" in MODULES and not NVCC:
            raise CompileError("The CUDA module needs nvcc. Put it on PATH, or set GEOMOPS_CUDA=pypi.")
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        modules = [compile_commands(extension.name.rsplit("._", 1)[1]) for extension in self.extensions]
        distinct = {self.object_path(command): command for commands in modules for command in commands}
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", min(os.cpu_count() or 1, 16)))) as pool:
            # The kernels take longest, and one that started last would leave the other cores idle.
            ordered = sorted(
                distinct.values(), key=lambda command: not Path(command[-1]).name.startswith(("cpu", "cuda"))
            )
            list(pool.map(self.compile_object, ordered))
            list(pool.map(self.link_module, self.extensions, modules))


MODULES = wanted_modules()
setup(
    packages=[
        *find_packages(include=["geomops*"], exclude=["geomops.kernels*"]),
        *(f"geomops.{name}" for name in find_packages(include=["kernels*"])),
    ],
    ext_modules=[Extension(f"geomops._runtime._{module}", [str(BINDING)]) for module in MODULES],
    cmdclass={"build_ext": BuildNative},
    setup_requires=[NVCC_PACKAGES] if NVCC_FROM_PYPI and not NVCC else [],
)
