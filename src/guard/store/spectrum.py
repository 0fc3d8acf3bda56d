"""Predicting a block of floats from the largest coefficients of its cosine transform.

A checkout must give the same bits on any machine, so the inverse transform multiplies integers
that are small enough for float64 to hold every sum exactly, in whatever order BLAS adds them.
"""

import struct
from dataclasses import dataclass
from functools import cache

import numpy as np

from guard.store import planes
from guard.store.planes import Array, Unpacker

FLOATS = ("float16", "bfloat16", "float32", "float64")

_POINTS = 64
_BASIS_SCALE = 2**14
_HEADER = struct.Struct("<Bddd")  # the dtype's place in FLOATS, unit, lowest, highest


@dataclass
class Spectrum:
    dtype: str
    count: int
    unit: float  # what 1 stands for in `coefficients`
    lowest: float
    highest: float
    coefficients: Array  # int16, mostly zero

    def predict(self) -> Array:
        """The block's bits. Staying in its range keeps, say, a variance from going negative."""
        rows = self.coefficients.reshape(-1, _POINTS).astype(np.float64) @ _basis()
        floats = rows.ravel()[: self.count] * (self.unit / _BASIS_SCALE)
        # Adding zero turns -0.0, which depends on the order of a sum, into 0.0.
        return to_bits(floats.clip(self.lowest, self.highest) + 0.0, self.dtype)

    def pack(self) -> bytes:
        header = _HEADER.pack(FLOATS.index(self.dtype), self.unit, self.lowest, self.highest)
        return planes.raw_section(header) + planes.pack_sparse(self.coefficients.view("<u2"))


def unpack(unpacker: Unpacker, count: int) -> Spectrum:
    code, unit, lowest, highest = _HEADER.unpack(unpacker.take(_HEADER.size, 1).tobytes())
    if code >= len(FLOATS):
        raise ValueError(code)
    coefficients = unpacker.take_sparse(count + -count % _POINTS, 2).view("<i2")
    return Spectrum(FLOATS[code], count, unit, lowest, highest, coefficients)


def analyse(floats: Array, dtype: str, keep: int) -> Spectrum:
    rows = np.pad(floats, (0, -len(floats) % _POINTS)).reshape(-1, _POINTS)
    exact = (rows @ (_basis().T / _BASIS_SCALE)).ravel()
    unit = float(np.abs(exact).max()) / 32767 or 1.0
    coefficients = np.zeros(len(exact), "<i2")
    kept = largest(exact, keep)
    coefficients[kept] = np.rint(exact[kept] / unit).clip(-32767, 32767)
    return Spectrum(dtype, len(floats), unit, floats.min(), floats.max(), coefficients)


def largest(values: Array, count: int) -> Array:
    """The places of the `count` values of greatest magnitude."""
    if count == 0:
        return np.empty(0, np.intp)
    return np.argpartition(np.abs(values), -count)[-count:].copy()


def to_floats(bits: Array, dtype: str) -> Array:
    floats = (bits.astype("<u4") << 16).view("<f4") if dtype == "bfloat16" else bits.view(dtype)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return floats.astype(np.float64)


def to_bits(floats: Array, dtype: str) -> Array:
    if dtype != "bfloat16":
        narrowed = floats.astype(dtype)
        return narrowed.view(f"<u{narrowed.itemsize}")
    bits = floats.astype("<f4").view("<u4")
    rounded: Array = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
    return rounded.astype("<u2")


@cache
def _basis() -> Array:
    """The orthonormal DCT-II, a frequency to a row, scaled and rounded to integers."""
    frequency, point = np.ogrid[:_POINTS, :_POINTS]
    cosines = np.cos(np.pi * frequency * (2 * point + 1) / (2 * _POINTS))
    basis: Array = np.rint(cosines * np.sqrt((1 + (frequency > 0)) / _POINTS) * _BASIS_SCALE)
    return basis
