"""What a device is, as far as tuning and native code depend on it."""

import ctypes
import math
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from numbers import Integral
from pathlib import Path

from .errors import InputError, UnavailableError
from .executable import executable

X86 = "x86-64"
"""The feature that all such processors have, on any system."""
_MOST_THREADS = 1024
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class GpuProperties:
    """What accelc's own kernels are written for. The defaults are the least that a desktop GPU offers."""

    architecture: str
    """Names the code that it runs: `gfx1100` or `sm_89` and their like, or `wgsl` or `opencl` for source text."""
    units: int = 8
    """Its compute units, or a guess at them where the driver does not tell."""
    shared_bytes: int = 32 * 1024
    """The shared memory that a group may have."""
    threads: int = 256
    """The most in a group."""
    half: bool = True
    """Whether its kernels can load and store fp16."""


@dataclass(frozen=True)
class Device:
    """A device as one provider sees it."""

    name: str
    index: int = 0
    driver: str = ""
    software: bool = False
    """Whether this is a GPU interface that really computes on the CPU."""
    versions: dict[str, str] = field(default_factory=dict)
    """The packages that drive it, as pip names them."""
    features: tuple[str, ...] = ()
    """The platform and instruction sets that native code may have used."""
    threads: int = 0
    """For a CPU, the cores that this process may use."""
    memory: int = 0
    """Dedicated memory in bytes, where known."""
    gpu: GpuProperties | None = None
    """Present where a launcher of accelc's own kernels found it."""

    @property
    def label(self) -> str:
        return f"{self.name} (software adapter)" if self.software else self.name

    def changes_since(self, tuned_on: "Device") -> list[str]:
        """The differences that could change a result, so that what was tuned is checked before it is used."""
        pairs = [
            ("device", tuned_on.name, self.name),
            ("driver", tuned_on.driver, self.driver),
            *((package, tuned_on.versions.get(package), version) for package, version in self.versions.items()),
        ]
        changes = [f"{what} was {then}, is {now}" for what, then, now in pairs if then != now]
        return changes + [f"this machine lacks {lacking}" for lacking in [self.lacks(tuned_on.features)] if lacking]

    def lacks(self, features: Iterable[str]) -> str:
        is_x86 = any(feature.endswith(("-x86_64", "-amd64")) for feature in self.features)
        return ", ".join(sorted(set(features) - {*self.features, *[X86] * is_x86}))


def cpu_device(*packages: str) -> Device:
    """This machine's CPU, driven by the named packages."""
    versions = {package: package_version(package) for package in packages}
    return Device(cpu_name(), versions=versions, features=cpu_features(), threads=usable_cores())


def package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError as error:
        raise UnavailableError(f"The package {package} is not installed.", f"Run: pip install {package}") from error


@cache
def cpu_name() -> str:
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            name = str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    elif sys.platform == "darwin":
        name = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    else:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace").splitlines()
        name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), platform.machine())
    return " ".join(name.split())


def wine_version() -> str | None:
    """None unless this is Windows' Python under Wine."""
    if sys.platform == "win32" and (ask := getattr(ctypes.CDLL("ntdll"), "wine_get_version", None)):
        ask.restype = ctypes.c_char_p
        return str(ask().decode())
    return None


AMX, AVX_VNNI, BF16 = "amxbf16", "avxvnni", "avx512bf16"
_CPUID_7_0_EDX = "53 b807000000 31c9 0fa2 89d0 5b c3"  # push rbx; eax = 7; ecx = 0; cpuid; eax = edx; pop rbx; ret
_CPUID_7_1_EAX = "53 b807000000 b901000000 0fa2 5b c3"  # push rbx; eax = 7; ecx = 1; cpuid; pop rbx; ret
_CPUID_80000001_ECX = "53 b801000080 0fa2 89c8 5b c3"  # push rbx; eax = 0x80000001; cpuid; eax = ecx; pop rbx; ret
_SAVED_REGISTERS = "31c9 0f01d0 c3"  # ecx = 0; xgetbv; ret
_ASK_FOR_TILES = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
# Names that every supported NumPy reports alike; its other names come and go between releases.
_INSTRUCTION_SETS = (
    *("AVX", "AVX2", "FMA3", "F16C", "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VBMI", "AVX512VNNI"),
    *("AVX512BF16", "AVX512FP16", "ASIMD", "ASIMDHP", "ASIMDDP", "SVE"),
)


def architecture() -> str:
    """This Python's. From 3.12 on, an x64 one that Windows on Arm emulates takes its machine for an Arm."""
    return (sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()).lower()


@cache
def cpu_features() -> tuple[str, ...]:
    present: dict[str, bool] = import_module("numpy._core._multiarray_umath").__cpu_features__
    system = f"{sys.platform}-{architecture()}"
    known = (name.lower() for name in _INSTRUCTION_SETS if present.get(name))
    has_vnni = present.get("AVX2", False) and _has_bits(_CPUID_7_1_EAX, 4)
    return (system, *known, *[AVX_VNNI] * has_vnni, *[AMX] * (present.get("AVX512BF16", False) and _obtain_amx()))


@cache
def has_spare_adders() -> bool:
    """Whether 512-bit additions run beside multiplications, as they do from Zen 4 on. Only AMD has SSE4a."""
    return "avx512f" in cpu_features() and _has_bits(_CPUID_80000001_ECX, 6)


def _obtain_amx() -> bool:
    """Linux ends a process that uses the tiles without having asked for them."""
    if not (_has_bits(_CPUID_7_0_EDX, 22, 24) and _has_bits(_SAVED_REGISTERS, 17, 18)):
        return False
    return sys.platform != "linux" or not ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_TILES))


def _has_bits(question: str, *bits: int) -> bool:
    """Puts to an x86 processor a question that neither NumPy nor Windows answers."""
    try:
        address, _memory = executable(bytes.fromhex(question))
    except UnavailableError:  # where no code may run, no kernel asks for it
        return False
    answer = ctypes.CFUNCTYPE(ctypes.c_uint32)(address)()
    return all(answer >> bit & 1 for bit in bits)


def checked_threads(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= _MOST_THREADS):
        raise InputError(f"The number of threads cannot be {threads!r}.", f"Give a whole number up to {_MOST_THREADS}.")
    return threads and int(threads)


def usable_cores() -> int:
    """The cores left to this process by its affinity and its container, counting hyperthreads once on Linux."""
    if sys.platform == "linux":
        cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
        return max(1, int(min(cores, _quota())))
    elif sys.platform == "win32":  # noqa: RET505 (mypy reads platform checks only as branches)
        own, machine = ctypes.c_size_t(), ctypes.c_size_t()
        ctypes.windll.kernel32.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(own), ctypes.byref(machine))
        return own.value.bit_count() if own.value != machine.value else os.cpu_count() or 1
    else:
        return os.cpu_count() or 1


def is_confined() -> bool:
    """Whether this process may use only a part of the machine. Engines count, and pin threads to, the whole."""
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), _quota()) < os.sysconf("SC_NPROCESSORS_ONLN")
    else:  # noqa: RET505
        return False


def allowed_threads(asked: int) -> int:
    """Zero leaves the number to the engine, which only a process that has the whole machine can afford."""
    return min(asked or usable_cores(), usable_cores()) if is_confined() else asked


def _quota() -> float:
    """How many processors' time its control group allows, or any group above that."""
    quotas = [math.inf]
    for line in _OWN_GROUPS.read_text(errors="surrogateescape").splitlines() if _OWN_GROUPS.exists() else ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, names = _GROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # the first version of control groups
            mount, names = _GROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may be told the host's path, and have its own group mounted as the root.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            if os.access(mount / group / names[0], os.R_OK):
                quota, period = " ".join((mount / group / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period) if quota.isdecimal() else math.inf)
    return min(quotas)


def _core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)
