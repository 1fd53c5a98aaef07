"""The processor that code is generated for."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from gradmesh.ir import DType
from gradmesh.layout.job import common_target

# What `GRADMESH_TARGET` may name: LLVM's processor, the features it implies, and its vector bytes.
NAMED = {
    "sse2": ("x86-64", ["+sse2"], 16),
    "avx2": ("x86-64-v3", ["+avx2", "+fma", "+f16c"], 32),
    "avx512": ("x86-64-v4", ["+avx512f", "+avx512bw", "+avx512dq", "+avx512vl", "+f16c"], 64),
}
# LLVM's names for the ARM servers' cores that have `bfdot`. It lists few features of an ARM host.
BFDOT_CORES = ("neoverse-v1", "neoverse-v2", "neoverse-v3", "neoverse-n2", "neoverse-n3", "grace")
# A product's operand of this dtype holds two bfloat16 terms in each element.
PAIR = np.dtype(np.uint32)


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    first_cache_bytes: int
    second_cache_bytes: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def pair_product(self) -> str | None:
        """LLVM's name for an instruction that adds two products of bfloat16 to each float32."""
        if not self.is_x86:
            has_it = self.cpu in BFDOT_CORES and self.vector_bytes == 16
            return "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if has_it else None
        # Intel's cores have it too, but take as long for it as for two multiplications.
        has_it = self.has("avx512bf16") and self.cpu.startswith("znver")
        return f"llvm.x86.avx512bf16.dpbf16ps.{8 * self.vector_bytes}" if has_it else None

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


def current_target() -> Target:
    return _target(common_target() or os.environ.get("GRADMESH_TARGET", ""))


def _cache_sizes() -> list[int]:
    """As Linux lists them: data first, then instructions, then the second level."""
    folder = Path("/sys/devices/system/cpu/cpu0/cache")
    try:
        return [int((folder / f"index{n}/size").read_text().strip("K\n")) << 10 for n in (0, 2)]
    except OSError, ValueError:
        return [32 << 10, 512 << 10]


@cache
def _target(name: str) -> Target:
    features = llvm.get_host_cpu_features().flatten()
    present = features.split(",")
    width = 64 if "+avx512f" in present else 32 if "+avx" in present else 16
    host = Target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), features, width, *_cache_sizes()
    )
    if not name:
        return host
    if name not in NAMED:
        raise ValueError(f"GRADMESH_TARGET needs one of {list(NAMED)}, got {name!r}")
    cpu, needed, width = NAMED[name]
    if set(needed) <= set(present):
        return host._replace(cpu=cpu, features=",".join(needed), vector_bytes=width)
    # The loops and tiles are those of the named target, and LLVM splits their vectors.
    return host._replace(vector_bytes=width)
