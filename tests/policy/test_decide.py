import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.core.errors import UsageError
from guard.core.units import GIB, MIB
from guard.policy.gpu import unenforceable
from guard.policy.limits import reserve_bytes
from guard.policy.memory import is_near_limit, safe_interval_s
from guard.policy.readings import Decision, Disk, MachineRam, Ram, Readings
from guard.runs.records import Gpu

from support.policies import AllPolicies, story


def hot(temperature_c, **more):
    card = Gpu(uuid="a", index=0, temperature_c=temperature_c, slowdown_temperature_c=95)
    return Readings(gpus=[card], **more)


def memory(run_gib, others_gib):
    run = int(run_gib * GIB)
    machine = MachineRam(100 * GIB, int((100 - run_gib - others_gib) * GIB))
    return Readings(machine=machine, ram=Ram(run, run, run))


@pytest.mark.parametrize(
    "flags",
    [
        {"gpu_pause_temp": "88"},
        {"gpu_resume_temp": "82"},
        {"gpu_pause_temp": "none", "gpu_resume_temp": "70"},
        {"max_system_ram": "1T"},
    ],
)
def test_contradictions_are_refused(limits, flags):
    with pytest.raises(UsageError):
        limits(**flags)


def test_vram_is_warned_of_without_a_limit_and_stopped_with_one(limits):
    readings = Readings(gpus=[Gpu(uuid="a", vram_bytes=9 * GIB, vram_total_bytes=10 * GIB)])
    assert list(AllPolicies(limits()).decide(readings, 0).warnings) == ["vram_high"]
    assert story(AllPolicies(limits(max_vram="80%")), [(0, readings)]) == "stop:vram"
    assert unenforceable(limits(), {"max-vram"}, readings.gpus) == {}
    assert list(unenforceable(limits(), {"max-vram"}, hot(50).gpus)) == ["unenforced:max-vram"]


def test_the_default_holds_back_a_tenth_of_the_ram_but_at_most_8_gib(limits):
    reserves = [reserve_bytes(limits(total), total * GIB) / GIB for total in (20, 512)]
    assert reserves == pytest.approx([2, 8])


@pytest.mark.parametrize(
    ("before", "last"),
    [
        pytest.param([(10, 10), (50, 10), (83, 10)], "stop:system_ram", id="the run leaks"),
        pytest.param([(76, 10), (81.98, 10), (81.99, 10.02)], "stop:system_ram", id="slowly"),
        pytest.param([(60, 10), (60, 10), (60, 33)], "pause", id="another program spikes"),
        pytest.param([(60, 10), (60, 31.9), (60, 32.1)], "pause", id="another program creeps"),
        pytest.param([(1, 10), (81, 10), (81, 12)], "pause", id="a big run is pushed over"),
    ],
)
def test_short_memory_pauses_at_once_and_stops_only_the_run_that_caused_it(limits, before, last):
    first, second, short = (memory(*split) for split in before)
    timeline = [(0, first), (60, second), (63, second), (66, short), (75, short), (76, short)]
    assert story(AllPolicies(limits()), timeline) == f"run run run pause pause {last}"


def test_a_run_that_has_been_flat_for_hours_is_not_blamed_for_anothers_slow_leak(limits):
    timeline = [(0, memory(1, 5)), *((s, memory(86, 5)) for s in range(60, 9000, 60))]
    timeline += [(9000 + s, memory(86, 5 + s / 1024)) for s in range(1100)]
    assert set(story(AllPolicies(limits()), timeline).split()) == {"run", "pause"}


def test_the_default_disk_limit_fits_a_small_filesystem_but_a_given_one_is_kept(limits):
    shm = [(0, Readings(disks=[Disk("/dev/shm", 60 * MIB, 64 * MIB)]))]
    assert [story(AllPolicies(limits(**flags)), shm) for flags in ({}, {"min_disk": "1G"})] == [
        "run",
        "pause",
    ]


def test_a_run_whose_ram_went_unread_is_not_taken_to_have_grown_from_nothing(limits):
    unread = Readings(machine=memory(60, 10).machine)
    timeline = [(0, memory(60, 10)), (60, unread), (63, unread), (66, memory(60, 33))]
    assert story(AllPolicies(limits()), [*timeline, (80, memory(60, 33))]).endswith("pause pause")


def test_only_a_reading_with_room_ends_a_memory_pause(limits):
    timeline = enumerate([memory(1, 92), Readings(), memory(1, 90.99), memory(1, 90)])
    assert story(AllPolicies(limits()), timeline) == "pause pause pause run"


def test_a_save_gets_no_room_in_the_last_third_of_the_reserve(limits):
    verdicts = [
        AllPolicies(limits()).decide(memory(gib, 0), 0, stopping=True) for gib in (97, 97.5)
    ]
    assert [verdict.no_room is not None for verdict in verdicts] == [False, True]


def test_ram_that_may_be_shared_is_confirmed_before_it_stops_a_run(limits):
    verdict = AllPolicies(limits(max_ram="2G")).decide(Readings(ram=Ram(3 * GIB, GIB, 3 * GIB)), 0)
    assert (verdict.confirm_ram, verdict.stop) == (True, None)


@given(st.integers(0, 2 * GIB))
def test_sampling_is_never_so_slow_that_the_fastest_growth_overshoots_by_64_mib(limits, held):
    interval_s = safe_interval_s(limits(max_ram="2G"), None, held)
    assert held + interval_s * 33.3 * GIB < 2 * GIB + 64 * MIB


def test_a_full_disk_pauses_until_a_reading_shows_room(limits):
    disks = [[Disk("/d", mib * MIB, GIB)] if mib else [] for mib in (256, 255, None, 257, 300)]
    timeline = enumerate(Readings(disks=reading) for reading in disks)
    assert story(AllPolicies(limits()), timeline) == "run pause pause pause run"


@pytest.mark.parametrize(
    ("more", "last"),
    [
        ({}, "pause"),
        ({"several_ranks": True}, "stop:gpu_temp"),
        ({"several_ranks": True, "paused_by_hand": True}, "pause"),
    ],
)
def test_ranks_are_stopped_before_their_collectives_time_out(limits, more, last):
    timeline = [(now_s, hot(83, **more)) for now_s in (0, 479, 480)]
    assert story(AllPolicies(limits()), timeline) == f"pause pause {last}"


@given(st.integers(0, 16 * GIB), st.integers(0, 32 * GIB))
def test_a_reading_that_is_near_no_ram_limit_calls_for_nothing(limits, held, available):
    given_limits, machine = limits(max_ram="8G"), MachineRam(32 * GIB, available)
    readings = Readings(machine=machine, ram=Ram(held, held // 2, held))
    if AllPolicies(given_limits).decide(readings, 0) != Decision():
        assert is_near_limit(given_limits, machine, held)


def test_a_run_with_room_to_spare_is_near_no_ram_limit(limits):
    assert not is_near_limit(limits(max_ram="8G"), MachineRam(32 * GIB, 20 * GIB), GIB)
