"""Digests of the sources that an op's results depend on. They ignore comments, and need no git."""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parents[2]

_TREES = ("csrc", "jax_halfops", "benchmarks/cases", "examples")
_SWITCH, _STOCK = "jax_halfops/_accelerate", "benchmarks/cases/stock"
# How the paths of each op's files begin. A file that no line claims counts for every op.
_CLAIMS = {
    op: (f"csrc/{op}/", f"jax_halfops/_{op}", f"benchmarks/cases/{op}", *others)
    for op, others in {
        "top_k": ["csrc/select/", _SWITCH],
        "gelu": [],
        "dot": ["csrc/blas/", "jax_halfops/_core/cublas"],
        "dense": [],
        "ragged": ["jax_halfops/_dot/xla", _SWITCH],
        "experts": [_STOCK],
        "moe": [],
        "quantized": [],
        "sample": ["benchmarks/cases/gpt2", _STOCK],
        "programs": [
            *(f"benchmarks/cases/{x}" for x in ("models", "gpt_oss", "qwen")),
            *("examples/", _STOCK),
        ],
    }.items()
}
_NEVER_TIMED = ("jax_halfops/__", "jax_halfops/_cli/", "jax_halfops/_export", "benchmarks/cases/__")
# The other ops that an op's cases run.
_USES = {
    "dense": ("dot", "gelu"),
    "experts": ("ragged", "top_k"),
    "moe": ("experts", "ragged", "top_k"),
    "quantized": ("experts", "moe", "ragged", "top_k"),
}

OPS = tuple(_CLAIMS)

# Strings are matched too, and kept, since one may hold the sign that starts a comment.
_STRING = r'(?P<string>"(?:\\.|[^"\\\n])*")'
_PYTHON_COMMENT = re.compile(rf'^ *"""[\s\S]*?"""$|{_STRING}|#.*', re.MULTILINE)
_CPP_COMMENT = re.compile(rf"{_STRING}|//.*|/\*[\s\S]*?\*/")
_COMMENTS = dict.fromkeys([".py", ".cmake", ".txt"], _PYTHON_COMMENT)
_COMMENTS |= dict.fromkeys([".h", ".cc", ".cu"], _CPP_COMMENT)


def _code(path: Path) -> str:
    text = _COMMENTS[path.suffix].sub(lambda x: x["string"] or "", path.read_text("utf-8"))
    return "\n".join(line.rstrip() for line in text.splitlines() if line.strip())


@functools.cache
def _digest(op: str, root: Path) -> str:
    claimed = sum(_CLAIMS.values(), _NEVER_TIMED)
    files = (x for tree in _TREES for x in (root / tree).rglob("*") if x.suffix in _COMMENTS)
    names = sorted(x.relative_to(root).as_posix() for x in files)
    own = (x for x in names if x.startswith(_CLAIMS[op]) or not x.startswith(claimed))
    return hashlib.sha256("\0".join(_code(root / x) for x in own).encode()).hexdigest()[:8]


def with_used(ops: Iterable[str]) -> list[str]:
    return sorted({each for op in ops for each in (op, *_USES.get(op, ()))})


def digests(ops: Iterable[str]) -> dict[str, str]:
    """One for each of these ops, and for each op that their cases run."""
    return {op: _digest(op, ROOT) for op in with_used(ops)}
