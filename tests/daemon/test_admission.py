from hypothesis import given
from hypothesis import strategies as st

from guard.core.units import GIB
from guard.daemon.admission import CardState, RunningJob, plan
from guard.daemon.queue import QueueEntry
from guard.policy.readings import MachineRam
from guard.runs.records import Gpu, Limits

ROOMY = MachineRam(100 * GIB, 90 * GIB)


def job(name, gpus=1, ram_gib=None, position=0, **fields):
    limits = Limits(
        gpu_pause_temp_c=82.0,
        gpu_resume_temp_c=75.0,
        max_system_ram_fraction=0.9,
        max_ram_bytes=ram_gib and ram_gib * GIB,
    )
    fields |= {"runs_dir": "/runs", "command": [], "submitted_at": "", "limits": limits}
    return QueueEntry(run_id=name, name=name, gpus=gpus, position=position, **fields)


def card(number, user=None, **readings):
    return CardState(Gpu(uuid=f"c{number}", index=number, **readings), user)


def started(ready, running_jobs=(), cards=(), machine=ROOMY, cpu_jobs=1):
    decided = plan(ready, running_jobs, cards, machine, cpu_jobs)
    return {entry.name: [gpu.uuid for gpu in gpus] for entry, gpus in decided.start}


def test_a_job_gets_cards_that_are_empty_cool_alive_and_among_those_it_chose():
    cards = [card(0, "blender"), card(1, temperature_c=76), card(2, lost=True), card(3), card(4)]
    assert started([job("a", among=["c0", "c4"]), job("b"), job("c")], [], cards) == {
        "a": ["c4"],
        "b": ["c3"],
    }
    assert plan([job("a", 3)], [], cards, ROOMY, 1).waiting == {"a": "waits for GPU 1 to cool"}


def test_small_jobs_do_not_take_the_card_that_a_big_one_waits_for():
    ready, running = [job("big", 2), job("small"), job("cpu", 0)], [RunningJob(job("x"), ["c0"])]
    assert started(ready, running, [card(0), card(1)]) == {"cpu": []}
    assert plan(ready, running, [card(0), card(1)], ROOMY, 1).waiting == {
        "big": "waits for 2 GPUs: GPU 0 is used by x"
    }


def test_ram_that_a_running_job_has_yet_to_take_is_not_free_nor_is_what_a_big_job_waits_for():
    running = [RunningJob(job("x", ram_gib=50), ["c0"], ram_bytes=GIB)]
    cards = [card(0), card(1), card(2)]
    assert started([job("a", ram_gib=30)], running, cards) == {"a": ["c1"]}
    assert started([job("a", ram_gib=32), job("b", ram_gib=1)], running, cards) == {}
    assert started([job("a", ram_gib=20), job("b", ram_gib=20)], running, cards) == {"a": ["c1"]}


def test_a_job_that_the_end_of_the_others_would_not_help_blocks_nobody():
    ready = [job("wide", 2), job("fat", ram_gib=85), job("fine")]
    decided = plan(ready, [], [card(0), card(1, lost=True)], ROOMY, 1)
    assert [entry.name for entry, _ in decided.start] == ["fine"]
    assert decided.waiting == {
        "wide": "needs 2 GPUs, and the daemon finds 1 for it",
        "fat": "waits for 85 GiB of RAM, which other programs hold",
    }


def test_jobs_without_a_card_take_turns():
    ready = [job("a", 0), job("b", 0)]
    assert started(ready) == {"a": []}
    assert started(ready, [RunningJob(job("x", 0), [])], cpu_jobs=2) == {"a": []}


def test_only_a_lower_job_is_parked_and_only_if_that_is_enough():
    def parked(urgent, *running_jobs, machine=ROOMY):
        cards = [card(number, "python", vram_used_bytes=20 * GIB) for number in (0, 1)]
        return list(plan([urgent], running_jobs, cards, machine, 1).park)

    low = RunningJob(job("low", priority=-1), ["c0"], parkable=True)
    middle = RunningJob(job("middle"), ["c1"], parkable=True)
    assert parked(job("a", priority=1), middle, low) == ["low"]
    assert parked(job("a", 2, priority=1), middle, low) == ["low", "middle"]
    assert parked(job("a", 2), middle, low) == []
    assert parked(job("a", priority=-1), middle, low) == []
    assert parked(job("a", priority=1), low._replace(parkable=False)) == []
    assert parked(job("a", priority=1), low, machine=MachineRam(100 * GIB, 25 * GIB)) == []


def test_a_parked_job_returns_before_its_equals_and_after_those_that_can_use_its_card():
    away = RunningJob(job("away", position=9), ["c0"], parked=True)

    def returns(ready, *running_jobs):
        return plan(ready, [away, *running_jobs], [card(0), card(1, "blender")], ROOMY, 1).unpark

    assert returns([job("equal")]) == ["away"]
    assert started([job("equal")], [away], [card(0)]) == {}
    assert returns([job("urgent", priority=1)]) == []
    assert returns([job("urgent but wide", 2, priority=1)]) == ["away"]
    assert returns([], RunningJob(job("borrower", priority=1), ["c0"])) == []
    assert returns([], RunningJob(job("higher", priority=1), ["c0"], parked=True)) == ["higher"]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2), st.booleans()), max_size=12))
def test_whatever_arrives_no_card_has_two_jobs_and_every_job_finishes(arrivals):
    cards, ready, running_jobs, finished = [card(n) for n in range(4)], [], {}, []
    for turn in range(100):
        if turn < len(arrivals):
            gpus, priority, preemptible = arrivals[turn]
            fields = {"position": turn, "priority": priority, "preemptible": preemptible}
            ready = sorted([*ready, job(str(turn), gpus, **fields)], key=lambda e: e.rank)
        decided = plan(ready, list(running_jobs.values()), cards, ROOMY, 1)
        for name in (*decided.park, *decided.unpark):
            goes = name in decided.park
            running_jobs[name] = running_jobs[name]._replace(parked=goes, parkable=not goes)
        for entry, gpus in decided.start:
            ready.remove(entry)
            running_jobs[entry.name] = RunningJob(
                entry, [g.uuid for g in gpus], parkable=entry.preemptible
            )
        active = [running_job for running_job in running_jobs.values() if not running_job.parked]
        in_use = [uuid for running_job in active for uuid in running_job.cards]
        assert len(in_use) == len(set(in_use))
        if active and turn % 4 == 3:
            finished.append(running_jobs.pop(active[0].entry.name))
    assert len(finished) == len(arrivals)
