"""The description of a CPU, and the table of known microarchitectures."""

from dataclasses import dataclass
from typing import NamedTuple

from loopwright.target.machine import MachineModel

KIB = 1024
BFLOAT16 = "avx512bf16"  # the feature that multiplies and adds pairs of them


@dataclass(frozen=True, slots=True)
class Target:
    """A machine to generate code for.

    Code uses exactly `features`, whatever else `cpu` has, so an executable can state its needs.
    """

    cpu: str  # LLVM's name for the microarchitecture
    triple: str  # architecture, OS and ABI
    features: tuple[str, ...]
    l1_bytes: int
    l2_bytes: int  # of one core
    l3_bytes: int

    @property
    def name(self) -> str:
        """What records are filed under. Schedules do not depend on the OS."""
        return f"cpu:{self.cpu}"

    @property
    def full_name(self) -> str:
        """The name with its OS and ABI; `resolve_target` gives this target back for it."""
        return f"{self.name}@{self.triple}"

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if "avx512f" in self.features or "neon" in self.features else 16

    @property
    def machine(self) -> MachineModel:
        return MICROARCHITECTURES.get(self.cpu, MICROARCHITECTURES["x86-64"]).machine

    def lanes(self, item_bytes: int) -> int:
        return self.vector_bytes // item_bytes

    def __str__(self) -> str:
        return self.name


def architecture_of(triple: str) -> str:
    name = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


_V1 = ("sse2",)
_V2 = (*_V1, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_V3_VNNI = (*_V3, "avxvnni")
_V4_VNNI = (*_V4, "avx512vnni")
_V4_BF16 = (*_V4, BFLOAT16, "avx512vnni")
_NEON = ("neon",)
_NEON_DOT = (*_NEON, "dotprod")
# Each vector is a whole cache line, so a tile has to use what it loads from L2 more often.
_WIDE = MachineModel(l2_load_cycles=2.0, stream_cycles=0.25, memory_bandwidth=16)


class Cpu(NamedTuple):
    features: tuple[str, ...]
    l1_kib: int
    l2_kib: int
    l3_kib: int
    machine: MachineModel = MachineModel()


# Sizes come from here even for the host, so that a target's name alone decides its code.
MICROARCHITECTURES = {
    "x86-64": Cpu(_V1, 32, 256, 8192),
    "x86-64-v2": Cpu(_V2, 32, 256, 8192),
    "x86-64-v3": Cpu(_V3, 32, 256, 8192),
    "x86-64-v4": Cpu(_V4, 32, 1024, 16384, _WIDE),
    "haswell": Cpu(_V3, 32, 256, 8192),
    "broadwell": Cpu(_V3, 32, 256, 8192),
    "skylake": Cpu(_V3, 32, 256, 8192),
    "alderlake": Cpu(_V3_VNNI, 48, 1280, 24576),
    "raptorlake": Cpu(_V3_VNNI, 48, 2048, 24576),
    "meteorlake": Cpu(_V3_VNNI, 48, 2048, 24576),
    "skylake-avx512": Cpu(_V4, 32, 1024, 32768, _WIDE),
    "cascadelake": Cpu(_V4_VNNI, 32, 1024, 32768, _WIDE),
    "icelake-client": Cpu(_V4_VNNI, 48, 512, 8192, _WIDE),
    "icelake-server": Cpu(_V4_VNNI, 48, 1280, 49152, _WIDE),
    "tigerlake": Cpu(_V4_VNNI, 48, 1280, 12288, _WIDE),
    "sapphirerapids": Cpu(_V4_BF16, 48, 2048, 65536, _WIDE),
    "emeraldrapids": Cpu(_V4_BF16, 48, 2048, 65536, _WIDE),
    "graniterapids": Cpu(_V4_BF16, 48, 2048, 65536, _WIDE),
    "znver1": Cpu(_V3, 32, 512, 8192),
    "znver2": Cpu(_V3, 32, 512, 16384),
    "znver3": Cpu(_V3, 32, 512, 32768),
    "znver4": Cpu(_V4_BF16, 32, 1024, 32768, _WIDE),
    "znver5": Cpu(_V4_BF16, 48, 1024, 32768, _WIDE),
    "armv8-a": Cpu(_NEON, 32, 512, 4096),
    "cortex-a72": Cpu(_NEON, 32, 512, 1024),
    "cortex-a76": Cpu(_NEON_DOT, 64, 512, 2048),
    "neoverse-n1": Cpu(_NEON_DOT, 64, 1024, 32768),
    "neoverse-n2": Cpu(_NEON_DOT, 64, 1024, 32768),
    "neoverse-v1": Cpu(_NEON_DOT, 64, 1024, 32768),
    "neoverse-v2": Cpu(_NEON_DOT, 64, 2048, 32768),
    "apple-m1": Cpu(_NEON_DOT, 128, 3072, 8192),
    "apple-m2": Cpu(_NEON_DOT, 128, 4096, 8192),
    "apple-m3": Cpu(_NEON_DOT, 128, 4096, 8192),
    "apple-m4": Cpu(_NEON_DOT, 128, 4096, 8192),
}

# For a host that is not in the table, or whose hypervisor hides features: the best comes first.
GENERIC_LEVELS = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "x86-64", "armv8-a")


def describe(cpu: str, triple: str) -> Target:
    features, l1, l2, l3, _ = MICROARCHITECTURES[cpu]
    return Target(cpu, triple, features, l1 * KIB, l2 * KIB, l3 * KIB)
