"""Reads what each device does from the text of a compiled program."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_ARRAY = r"(\w+)\[([\d,]*)\]"
_COLLECTIVES = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+"
_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f8e4m3fn": "float8_e4m3fn",
    "s8": "int8",
    "s32": "int32",
    "u8": "uint8",
    "u32": "uint32",
}
_ATTRIBUTE_TYPES = {"f32": np.float32, "i32": np.int32, "i64": np.int64}


def _structs(text):
    return [
        jax.ShapeDtypeStruct(tuple(map(int, re.findall(r"\d+", sizes))), jnp.dtype(_DTYPES[dtype]))
        for dtype, sizes in re.findall(_ARRAY, text)
    ]


def result_shapes(compiled):
    """Of one device's shards. JAX 0.10 has no `output_shardings` for devices that are absent."""
    results = re.search(r"entry_computation_layout=.*?->(.*?)}, (?!\w+\[|/)", compiled.as_text())[1]
    return [x.shape for x in _structs(results)]


class Collective(NamedTuple):
    kind: str
    elements: int  # That one device receives.
    bytes: int


def collectives(compiled):
    """One for each array that a collective yields."""
    found = re.findall(rf" = (.*?) ({_COLLECTIVES})(?:-done)?\(", compiled.as_text())
    return [
        Collective(kind, x.size, x.size * x.dtype.itemsize)
        for types, kind in found
        for x in _structs(types)
    ]


class Call(NamedTuple):
    name: str  # Without the prefix.
    operands: list
    results: list
    attributes: dict

    def run(self, *operands):
        call = jax.ffi.ffi_call(f"jax_halfops_{self.name}", self.results)
        return call(*operands, **self.attributes)


def calls(compiled):
    """Our custom calls."""
    found = []
    for line in compiled.as_text().splitlines():
        if match := re.search(r' = (.*?) custom-call\(.*target="jax_halfops_(\w+)"', line):
            operands = re.search(r"operand_layout_constraints={(.*?})}", line)[1]
            settings = re.findall(
                r"(\w+) = ([-+.\w]+)(?: : (\w+))?", line.split("backend_config")[1]
            )
            attributes = {
                name: _ATTRIBUTE_TYPES[kind](value) if kind else value == "true"
                for name, value, kind in settings
            }
            found.append(Call(match[2], _structs(operands), _structs(match[1]), attributes))
    return found
