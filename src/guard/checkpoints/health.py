"""Whether a checkpoint's weights have turned NaN or infinite, judged by a sample of each tensor.

They have if most weight tensors are not finite, or if one is not that was in an earlier save.
Any other NaN may be meant, or harmless, and is only reported.
"""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import compress
from typing import Literal, NamedTuple

from msgspec import Struct

from guard.core import jsonio
from guard.formats.base import names_optimizer
from guard.formats.samples import FLOAT_BYTES, Sample, sample_floats
from guard.metrics.names import is_result
from guard.runs.run import RunFolder

# A file does not say which tensors are weights, so their names must. An optimizer's are not,
_IN_OPTIMIZER = re.compile(r"(?:^|[._])optim(?:izer)?s?(?:_[a-z_]{1,20})?\.")
# and any others with these names are.
_PARAMETER = re.compile(r"(?:weight|bias|kernel|(?:^|\.)(?:w\d*$|vars\.\d+$))[^.]*$", re.I)
# Of the rest, these are not: an optimizer's state, masks, and what a script measured or predicted.
_NOT_A_WEIGHT = re.compile(
    r"(?:^|\.)state\.\d+\.|(?<![a-z])(?:opt|optim|optimizer|exp_avg|grad|mask|loss|metric|score|acc"
    r"|accuracy|history|stat|result|reward|pred|prediction|logit|label|target|callback)(?:e?s)?"
    r"(?![a-z])",
    re.I,
)
_NAMELESS = re.compile(r"(?:arr_)?[\d.]*")
# One tensor is `model.fc.weight` in a training state, and `fc.weight` in the weights alone.
_WRAPPERS = re.compile(r"^(?:(?:(?=\w*(?:model|state))\w+|module|net|_orig_mod)\.)+")
_MAX_NAME_CHARACTERS = 300

_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
_UNSIGNED: dict[int, Literal["H", "I", "Q"]] = {2: "H", 4: "I", 8: "Q"}


class Health(NamedTuple):
    finite: bool | None  # None if no weights could be read
    problem: str | None = None  # why they are not finite, or which other tensor is not


class _Values(NamedTuple):
    """What a sample holds besides finite numbers."""

    nan_or_infinite: float = 0.0  # as a share of it
    may_be_mask: bool = False  # it has nothing but finite numbers and -inf
    is_packed: bool = False  # its bits are not floats at all, as with 4-bit weights


class _Tensor(NamedTuple):
    name: str
    identity: str  # the same in every save that has this tensor
    kind: Literal["parameter", "other weight", "no weight"]
    values: _Values

    @property
    def is_damaged(self) -> bool:
        """Whether a weight that used to be finite has stopped being so."""
        if self.values.is_packed or not self.values.nan_or_infinite:
            return False
        return self.kind == "parameter" or not self.values.may_be_mask

    @property
    def is_plainly_damaged(self) -> bool:
        """Whether a weight is damaged, whatever it used to be.

        One of uncertain kind may be data with missing values, so a few NaN are not enough.
        """
        is_enough = self.kind == "parameter" or self.values.nan_or_infinite > 0.5
        return self.is_damaged and is_enough and not self.values.may_be_mask


class _FirstFinite(Struct):
    """A line of finite.jsonl: the tensors that were finite in a save, and in none before it."""

    saved_ns: int
    tensors: list[str]


class HealthCheck:
    """Judges a run's saves. What it must remember of earlier ones is kept in the run's folder."""

    def __init__(self, run: RunFolder) -> None:
        self._file = run.finite_tensors_file
        self._finite_since_ns: dict[str, int] | None = None  # by identity

    def check(self, paths: Iterable[str], saved_ns: int, under: str = "") -> Health:
        """Judge the save that these files make up, by its tensors `under` a key. Raises OSError."""
        tensors = [tensor for path in paths for tensor in _tensors_in(path, under)]
        weights = [tensor for tensor in tensors if tensor.kind != "no weight"]
        finite_since_ns = self._remember(weights, saved_ns)

        # Where names tell which are the parameters, buffers have no vote.
        voters = [tensor for tensor in weights if tensor.kind == "parameter"] or weights
        lost = sum(tensor.is_plainly_damaged for tensor in voters)
        if 2 * lost > len(voters):
            share = f"{lost} of its {len(voters)} weight tensors" if lost > 1 else "its weights"
            return Health(False, f"NaN or infinity in {share}")
        for tensor in weights:
            if tensor.is_damaged and finite_since_ns.get(tensor.identity, saved_ns) < saved_ns:
                return Health(False, f"NaN or infinity in {tensor.name}, which was finite before")

        # Lightning's callbacks keep an infinite best score in every healthy save.
        odd = (tensor.name for tensor in tensors if tensor.values.nan_or_infinite)
        others = [name for name in odd if not name.startswith("callbacks.")]
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        problem = f"NaN or infinity in {others[0]}{more}, which may be harmless" if others else None
        return Health(True if weights else None, problem)

    def _remember(self, weights: list[_Tensor], saved_ns: int) -> dict[str, int]:
        """Note which weights are finite in this save. Returns when each first was."""
        if self._finite_since_ns is None:
            self._finite_since_ns = {}
            with suppress(OSError):
                for line in jsonio.read_lines(self._file, _FirstFinite):
                    self._finite_since_ns |= dict.fromkeys(line.tensors, line.saved_ns)
        known = self._finite_since_ns
        # Each rank's file may have a tensor of the same name.
        finite = {t.identity for t in weights} - {
            t.identity for t in weights if t.values.nan_or_infinite
        }
        if new := sorted(one for one in finite if known.get(one, math.inf) > saved_ns):
            known |= dict.fromkeys(new, saved_ns)
            with suppress(OSError):  # a full disk costs only the next attempt its memory
                jsonio.append_line(self._file, _FirstFinite(saved_ns, new))
        return known


def _tensors_in(path: str, under: str) -> list[_Tensor]:
    """Where a file keeps its network under a key such as `model`, what lies beside is no weight."""
    tensors = [_describe(s, path) for s in sample_floats(path) if s.name.startswith(under)]
    parameters = [tensor.name for tensor in tensors if tensor.kind == "parameter"]
    if not any(map(_WRAPPERS.match, parameters)):
        return tensors
    networks = {name.partition(".")[0] for name in parameters}
    return [
        tensor if tensor.name.partition(".")[0] in networks else tensor._replace(kind="no weight")
        for tensor in tensors
    ]


def _describe(sample: Sample, path: str) -> _Tensor:
    name = sample.name[-_MAX_NAME_CHARACTERS:]
    label = f"{_WRAPPERS.sub('', name)}{sample.shape}".encode(errors="replace")
    if _NAMELESS.fullmatch(name):
        stem = os.path.splitext(os.path.basename(path))[0]
        name = f"{stem}.{name}".rstrip(".")
    identity = hashlib.blake2b(label, digest_size=8).hexdigest()
    kind: Literal["parameter", "other weight", "no weight"]
    if not sample.shape or names_optimizer(name) or _IN_OPTIMIZER.search(name):
        kind = "no weight"
    elif _PARAMETER.search(name):
        kind = "parameter"
    elif math.prod(sample.shape) == 1 or _NOT_A_WEIGHT.search(name) or is_result(name):
        kind = "no weight"
    else:
        kind = "other weight"
    return _Tensor(name, identity, kind, _count_values(sample))


def _count_values(sample: Sample) -> _Values:
    """In each type, NaN and the infinities are the values whose exponent bits are all ones."""
    item_bytes, fraction_bits = FLOAT_BYTES[sample.dtype], _FRACTION_BITS[sample.dtype]
    sign, fraction = 1 << 8 * item_bytes - 1, (1 << fraction_bits) - 1
    infinity = sign - 1 - fraction
    top_bytes = sample.data[item_bytes - 1 :: item_bytes]
    is_candidate = top_bytes.translate(_top_byte_table(infinity >> 8 * (item_bytes - 1)))
    if 1 not in is_candidate:
        return _Values()  # the usual case, decided without a loop over the elements

    counts = Counter(compress(memoryview(sample.data).cast(_UNSIGNED[item_bytes]), is_candidate))
    special = {bits: count for bits, count in counts.items() if bits & infinity == infinity}
    share = sum(special.values()) / len(top_bytes)
    # Arithmetic makes NaN with the first bit of the fraction set, or all. Other data has any.
    fractions = {bits & fraction for bits in special}
    is_packed = share < 0.5 and not fractions <= {0, 1 << fraction_bits - 1, fraction}
    return _Values(share, share < 1 and special.keys() == {sign | infinity}, is_packed)


@cache
def _top_byte_table(exponent_bits: int) -> bytes:
    """For each value of a float's top byte, 1 if it has all of these bits."""
    return bytes(top & exponent_bits == exponent_bits for top in range(256))
