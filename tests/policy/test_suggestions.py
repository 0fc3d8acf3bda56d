import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.core.units import GIB, MIB
from guard.policy.suggestions import CardSize, suggest

AMPLE_SHM = 16 * GIB
RTX_4090 = CardSize(24 * GIB, 95.0, (8, 9))
RTX_2060 = CardSize(6 * GIB, 91.0, (7, 5))
GTX_1080 = CardSize(8 * GIB, 96.0, (6, 1))


@pytest.mark.parametrize(
    ("cores", "ram", "shm", "cards", "threads", "workers", "max_ram"),
    [
        (1, GIB, AMPLE_SHM, [], 1, 0, 768 * MIB),
        (8, 16 * GIB, AMPLE_SHM, [RTX_4090], 7, 6, 12 * GIB),
        (8, 16 * GIB, 64 * MIB, [RTX_4090], 7, 0, 12 * GIB),
        (32, 8 * GIB, None, [RTX_4090], 28, 3, 6 * GIB),
        (32, 64 * GIB, AMPLE_SHM, [RTX_4090], 28, 8, 48 * GIB),
        (32, 512 * GIB, AMPLE_SHM, [RTX_4090] * 4, 28, 6, 480 * GIB),
    ],
)
def test_workers_and_ram_follow_the_machine(cores, ram, shm, cards, threads, workers, max_ram):
    safe = suggest(cores, ram, shm, cards)
    assert (safe.cpu_threads, safe.loader_workers) == (threads, workers)
    assert safe.max_ram_bytes == max_ram


@pytest.mark.parametrize(
    ("cards", "vram_gib", "heat", "precision", "largest", "steps"),
    [
        ([], None, (None, None, None), None, 64, 4),
        ([RTX_4090], 21.6, (90, 83, 95), "bf16", 128, 2),
        ([RTX_4090, RTX_2060], 5.4, (86, 79, 91), "fp16", 32, 8),
        ([GTX_1080], 7.2, (91, 84, 96), None, 32, 8),
        ([CardSize(140 * GIB, 87.0, (9, 0))], 126, (82, 75, 87), "bf16", 256, 1),
        ([CardSize()], None, (82, 75, 87), "fp16", 64, 4),
    ],
)
def test_the_weakest_card_decides(cards, vram_gib, heat, precision, largest, steps):
    safe = suggest(8, 16 * GIB, AMPLE_SHM, cards)
    assert safe.max_vram_bytes == (vram_gib and pytest.approx(vram_gib * GIB))
    assert (safe.gpu_pause_temp_c, safe.gpu_resume_temp_c, safe.gpu_abort_temp_c) == heat
    assert safe.mixed_precision == precision
    assert (safe.batch_candidates[-1], safe.gradient_accumulation_steps) == (largest, steps)


@given(st.integers(1, 512), st.integers(64 * MIB, 4096 * GIB), st.integers(0, 8))
def test_no_machine_is_told_to_use_more_than_it_has(cores, ram, count):
    safe = suggest(cores, ram, AMPLE_SHM, [RTX_2060] * count)
    assert 0 <= safe.loader_workers * max(1, count) < safe.cpu_threads <= cores
    assert ram / 2 < safe.max_ram_bytes < ram
    assert safe.batch_candidates[-1] * safe.gradient_accumulation_steps == safe.effective_batch
