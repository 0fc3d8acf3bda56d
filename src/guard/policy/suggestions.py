"""The settings that `guard profile` suggests for a machine, from its size alone."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from guard.core.units import GIB, MIB
from guard.policy.gpu import temperatures
from guard.runs.records import Gpu, Limits

VRAM_TARGET_FRACTION = 0.9

_RAM_RESERVE_FRACTION = 0.25
_LARGEST_RAM_RESERVE_BYTES = 32 * GIB
_MAX_WORKERS = 8
_RAM_FOR_A_WORKER_BYTES = 2 * GIB
_LEAST_SHM_BYTES = 256 * MIB  # workers hand batches over in /dev/shm, and Docker's is 64 MiB
_MEMORY_FOR_A_SAMPLE_BYTES = 128 * MIB
_EFFECTIVE_BATCH = 256


class CardSize(NamedTuple):
    vram_total_bytes: int | None = None
    slowdown_temperature_c: float | None = None
    compute_capability: tuple[int, int] | None = None
    max_operating_temperature_c: float | None = None


class Suggested(Struct, frozen=True, kw_only=True):
    cpu_threads: int
    loader_workers: int  # for each GPU
    max_ram_bytes: int
    max_vram_fraction: float | None = None
    max_vram_bytes: int | None = None  # on the smallest card
    gpu_pause_temp_c: float | None = None
    gpu_resume_temp_c: float | None = None
    gpu_abort_temp_c: float | None = None
    mixed_precision: Literal["bf16", "fp16"] | None = None
    batch_candidates: list[int]
    effective_batch: int
    gradient_accumulation_steps: int  # that reach `effective_batch` with the largest candidate


def suggest(
    cores: int, ram_total_bytes: int, shm_bytes: int | None, cards: Sequence[CardSize]
) -> Suggested:
    """Settings that are safe on such a machine. With several cards, the weakest decides."""
    ranks = max(1, len(cards))
    threads = max(1, cores - max(1, cores // 8))  # the rest keep the desktop and guard responsive
    ram_bytes = ram_target_bytes(ram_total_bytes)
    workers = min(_MAX_WORKERS, threads // ranks - 1, ram_bytes // ranks // _RAM_FOR_A_WORKER_BYTES)
    if shm_bytes is not None and shm_bytes < _LEAST_SHM_BYTES:
        workers = 0
    smallest = min(filter(None, (card.vram_total_bytes for card in cards)), default=None)
    vram_bytes = smallest and int(smallest * VRAM_TARGET_FRACTION)
    most_samples = min(_EFFECTIVE_BATCH, (vram_bytes or ram_bytes) // _MEMORY_FOR_A_SAMPLE_BYTES)
    candidates = [1 << power for power in range(max(1, most_samples).bit_length())]
    pause_c, resume_c, abort_c = _temperatures(cards) if cards else (None, None, None)
    return Suggested(
        cpu_threads=threads,
        loader_workers=max(0, workers),
        max_ram_bytes=ram_bytes,
        max_vram_fraction=VRAM_TARGET_FRACTION if smallest else None,
        max_vram_bytes=vram_bytes,
        gpu_pause_temp_c=pause_c,
        gpu_resume_temp_c=resume_c,
        gpu_abort_temp_c=abort_c,
        mixed_precision=_precision(cards),
        batch_candidates=candidates,
        effective_batch=_EFFECTIVE_BATCH,
        gradient_accumulation_steps=_EFFECTIVE_BATCH // candidates[-1],
    )


def ram_target_bytes(total_bytes: int) -> int:
    """The RAM that one run can safely use, rounded down to a size that one would type."""
    target = total_bytes - min(int(total_bytes * _RAM_RESERVE_FRACTION), _LARGEST_RAM_RESERVE_BYTES)
    unit = GIB if target >= 8 * GIB else 64 * MIB if target >= GIB else MIB
    return target // unit * unit


def _temperatures(cards: Sequence[CardSize]) -> tuple[float | None, float | None, float | None]:
    """The pause, resume and abort temperatures of `auto`, on the card where they are lowest."""
    auto = Limits(gpu_pause_temp_c="auto", gpu_resume_temp_c="auto", gpu_abort_temp_c="auto")
    gpus = (
        Gpu(uuid="", slowdown_temperature_c=slowdown_c, max_operating_temperature_c=operating_c)
        for _, slowdown_c, _, operating_c in cards
    )
    return min(temperatures(auto, gpu) for gpu in gpus)


def _precision(cards: Sequence[CardSize]) -> Literal["bf16", "fp16"] | None:
    """Tensor cores came with compute capability 7.0, and bf16 with 8.0. Any card can do fp16."""
    oldest = min((card.compute_capability or (7, 0) for card in cards), default=(0, 0))
    return "bf16" if oldest >= (8, 0) else "fp16" if oldest >= (7, 0) else None
