"""Compiles for an NVIDIA H100 on a machine that has none, and reads the compiler's plan.

XLA needs only a description of the card. The result cannot be run, so everything here is a
compile-time plan and never a timing; autotuning is off, and a real card may tile differently.
Needs `jax[cuda13]`. Import this module before jax.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"

import jax
from jax.experimental import topologies

_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9}",
}
_TARGET = (
    f"gpu_device_info {{{' '.join(f'{key}: {value}' for key, value in _CARD.items())}}} "
    'platform_name: "CUDA" dnn_version_info {major: 9 minor: 10} '
    'device_description_str: "NVIDIA H100 80GB HBM3"'
)
_NOT_KERNELS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


@dataclasses.dataclass(frozen=True)
class Plan:
    temp_bytes: int  # the compiler's own figure, beyond arguments and results
    hlo: str = dataclasses.field(repr=False)

    def moved_bytes(self) -> int:
        """An estimate: each kernel reads each operand once, and writes its results once.

        An operand that a kernel only gathers from counts for what is gathered, and one that
        it scatters into in place for what is written.
        """
        if " while(" in self.hlo:
            raise ValueError("The estimate does not follow loops.")
        programs = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", self.hlo, re.M | re.S))
        entry, moved = _instructions(programs["ENTRY"]), 0
        for size, op, operands, line in entry.values():
            if op == "fusion":
                body = _instructions(programs[re.findall(r"calls=(%[\w.-]+)", line)[0]])
                for target, op, inputs, _ in body.values():
                    size -= target - body[inputs[2]][0] if op == "scatter" else 0
                moved += size + sum(
                    _read(name, body) for name in body if body[name][1] == "parameter"
                )
            elif op not in _NOT_KERNELS:
                for target, op, inputs, _ in body.values():
                    size -= target - body[inputs[2]][0] if op == "scatter" else 0
                moved += size + sum(entry[name][0] for name in operands)
        return round(moved)


def devices(count: int = 1) -> list[Any]:
    """Cards to build a mesh from."""
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET, topology=f"1x1x{count}"
    ).devices


def plan(function: Callable[..., Any], *arguments: Any, **jit_options: Any) -> Plan:
    """Compiles `function` for trees of `jax.ShapeDtypeStruct`, by default on one card."""
    card = jax.NamedSharding(jax.sharding.Mesh(devices(), ["card"]), jax.P())
    placed = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding or card), arguments
    )
    compiled = jax.jit(function, **jit_options).lower(*placed).compile()
    return Plan(compiled.memory_analysis().temp_size_in_bytes, compiled.as_text())


def _instructions(program: str) -> dict[str, tuple[int, str, list[str], str]]:
    """Each instruction's bytes, operation, operands and text, by its name."""
    found = re.finditer(r"(?:ROOT )?(%\S+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\).*", program)
    return {m[1]: (_bytes(m[2]), m[3], re.findall(r"%[\w.-]+", m[4]), m[0]) for m in found}


def _bytes(types: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )


def _read(name: str, body: dict[str, tuple[int, str, list[str], str]]) -> float:
    size = body[name][0]
    users = [(user, *body[user]) for user in body if name in body[user][2]]
    if users and all(
        op in ("bitcast", "convert") and "ROOT" not in line for _, _, op, _, line in users
    ):
        return min(size, sum(_read(user, body) * size / own for user, own, *_ in users))
    if users and all(
        op in ("gather", "scatter") and inputs[0] == name for *_, op, inputs, _ in users
    ):
        return min(size, sum(gathered for _, gathered, op, *_ in users if op == "gather"))
    return size
