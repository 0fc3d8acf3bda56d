"""Approximating a block of floats by the largest coefficients of its cosine transform.

A checkout must give the same bits on any machine, so the inverse transform multiplies integers that
are small enough for float64 to hold every sum exactly, in whatever order BLAS adds them.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")

POINTS = 64  # values per transform
_BASIS_SCALE = 2**14


@dataclass
class Spectrum:
    """The kept coefficients of `count` floats that range from `lowest` to `highest`."""

    dtype: str
    count: int
    unit: float  # the scale of `coefficients`
    lowest: float
    highest: float
    coefficients: Array  # int16, mostly zero

    def predict(self) -> Array:
        """The approximation's bits, clipped to the range so that no variance turns negative."""
        rows = self.coefficients.reshape(-1, POINTS).astype(np.float64) @ _basis()
        floats = rows.ravel()[: self.count] * (self.unit / _BASIS_SCALE)
        # Adding zero turns -0.0, which depends on the order of a sum, into 0.0.
        return to_bits(floats.clip(self.lowest, self.highest) + 0.0, self.dtype)


def analyse(floats: Array, dtype: str, keep: int) -> Spectrum:
    """Transform `floats` and keep the `keep` largest coefficients."""
    rows = np.pad(floats, (0, -len(floats) % POINTS)).reshape(-1, POINTS)
    exact = (rows @ (_basis().T / _BASIS_SCALE)).ravel()
    unit = float(np.abs(exact).max()) / 32767 or 1.0
    coefficients = np.zeros(len(exact), "<i2")
    kept = largest(exact, keep)
    coefficients[kept] = np.rint(exact[kept] / unit).clip(-32767, 32767)
    return Spectrum(dtype, len(floats), unit, floats.min(), floats.max(), coefficients)


def largest(values: Array, count: int) -> Array:
    """The indices of the `count` values of greatest magnitude."""
    if count == 0:
        return np.empty(0, np.intp)
    return np.argpartition(np.abs(values), -count)[-count:].copy()


def to_floats(bits: Array, dtype: str) -> Array:
    """Unsigned integers that hold the bits of `dtype` values, as float64."""
    floats = (bits.astype("<u4") << 16).view("<f4") if dtype == "bfloat16" else bits.view(dtype)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return floats.astype(np.float64)


def to_bits(floats: Array, dtype: str) -> Array:
    """The inverse of `to_floats`, rounding to `dtype`."""
    if dtype != "bfloat16":
        narrowed = floats.astype(dtype)
        return narrowed.view(f"<u{narrowed.itemsize}")
    bits = floats.astype("<f4").view("<u4")
    rounded: Array = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
    return rounded.astype("<u2")


@cache
def _basis() -> Array:
    """The orthonormal DCT-II, a frequency to a row, scaled and rounded to integers."""
    frequency, point = np.ogrid[:POINTS, :POINTS]
    cosines = np.cos(np.pi * frequency * (2 * point + 1) / (2 * POINTS))
    basis: Array = np.rint(cosines * np.sqrt((1 + (frequency > 0)) / POINTS) * _BASIS_SCALE)
    return basis
