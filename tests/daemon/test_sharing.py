import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from guard.core.units import GIB, MIB
from guard.daemon.admission import CardState, RunningJob, plan
from guard.daemon.queue import QueueEntry
from guard.policy.limits import limits_from
from guard.policy.readings import MachineRam, Readings
from guard.runs.records import Gpu
from guard.runs.settings import Settings

from support.hot_card import LIMIT_C, HotCard
from support.job_queue import UniqueCards
from support.policies import AllPolicies
from support.waiting import wait_for

ROOMY = MachineRam(100 * GIB, 90 * GIB)
DEFAULTS = limits_from(Settings({}, Path("/")), ROOMY.total_bytes)


def job(name, vram=None, **fields):
    """`vram` is GiB as an int, or a share as a float. With none, it wants a whole card."""
    limits = replace(
        DEFAULTS,
        max_vram_bytes=vram * GIB if isinstance(vram, int) else None,
        max_vram_fraction=vram if isinstance(vram, float) else None,
    )
    fields = {"runs_dir": "/", "command": [], "submitted_at": "", "position": 0} | fields
    return QueueEntry(
        run_id=name, name=name, gpus=1, shares_gpu=bool(vram), limits=limits, **fields
    )


def card(number=0, used_gib=0, jobs_gib=0, total_gib=24, outside_user=None, **readings):
    gpu = Gpu(uuid=f"c{number}", index=number, vram_used_bytes=used_gib * GIB, **readings)
    gpu.vram_total_bytes = total_gib and total_gib * GIB
    jobs_bytes = jobs_gib and jobs_gib * GIB
    user = outside_user or ("python" if jobs_gib != 0 else None)
    return CardState(gpu, user, outside_user, jobs_bytes, driver_bytes=512 * MIB)


def decide(ready, running, cards):
    """By job: the card that it starts on, or why it waits. `running` are on the first card."""
    decided = plan(ready, [RunningJob(entry, ["c0"]) for entry in running], cards, ROOMY, 1)
    return {entry.name: gpus[0].uuid for entry, gpus in decided.start} | decided.waiting


def test_sharers_spread_over_the_free_cards_and_then_fill_them():
    ready = [job(name, 0.45) for name in "abcdef"]
    assert decide(ready, [], [card(0), card(1)]) == {
        "a": "c0",
        "b": "c1",
        "c": "c0",
        "d": "c1",
        "e": "waits for 45% of a card's VRAM: GPU 0 has 21.6 GiB of 23.5 GiB reserved by a, c; "
        "GPU 1 has 21.6 GiB of 23.5 GiB reserved by b, d",
    }


@pytest.mark.parametrize(
    ("vram", "state", "outcome"),
    [
        (13, card(used_gib=1, jobs_gib=1, temperature_c=81, utilization_percent=100), "c0"),
        (14, card(used_gib=1, jobs_gib=1), "GPU 0 has 10 GiB of 23.5 GiB reserved by x"),
        (13, card(used_gib=2, jobs_gib=1), "needs room for its desktop or other programs"),
        (4, card(used_gib=1, jobs_gib=1, temperature_c=82), "waits for GPU 0 to cool"),
        (4, card(used_gib=2, jobs_gib=1, outside_user="blender"), "is also used by blender"),
        (4, card(used_gib=5, jobs_gib=1), "also used by programs that hold over 2 GiB of it"),
        (11, card(used_gib=9, jobs_gib=None), "c0"),
        (4, card(used_gib=13, jobs_gib=None), "also used by programs that hold over 2 GiB of it"),
        (4, card(total_gib=None), "GPU 0 is used by x"),
        (None, card(), "waits for 1 GPU: GPU 0 is used by x"),
    ],
)
def test_what_a_job_may_do_beside_a_sharer(vram, state, outcome):
    assert decide([job("a", vram)], [job("x", 10)], [state])["a"].endswith(outcome)


def test_no_sharer_joins_a_job_that_did_not_ask_to_share():
    assert decide([job("a", 1)], [job("x")], [card()]) == {
        "a": "waits for 1 GiB of VRAM: GPU 0 is used by x"
    }
    assert "b" not in decide([job("a"), job("b", 1)], [], [card()])


@pytest.mark.parametrize("first", [job("first"), job("first", 23)])
@pytest.mark.parametrize("jobs_gib", [3, None])
def test_small_sharers_do_not_starve_the_job_that_is_first_in_line(first, jobs_gib):
    state = card(used_gib=3, jobs_gib=jobs_gib)
    assert list(decide([first, job("small", 2)], [job("x", 4)], [state])) == ["first"]


def test_a_sharer_keeps_others_only_from_cards_that_could_hold_it():
    cards = [card(0), card(1, total_gib=8, used_gib=1)]
    ready = [job("huge", 30), job("tight", 7, among=["c1"]), job("big", 20), job("small", 2)]
    assert decide(ready, [job("x", 10)], cards) == {
        "huge": "needs 30 GiB of VRAM, and the daemon finds no card that large",
        "tight": "waits for 7 GiB of VRAM, of which other programs hold too much",
        "big": "waits for 20 GiB of VRAM: GPU 0 has 10 GiB of 23.5 GiB reserved by x",
        "small": "c1",
    }


def test_a_parked_job_returns_when_the_last_sharer_has_left_and_no_equal_joins_meanwhile():
    away = RunningJob(job("away"), ["c0"], parked=True)
    guest = RunningJob(job("guest", 4, priority=1), ["c0"])
    decided = plan(
        [job("urgent", 4, priority=1), job("equal", 4)], [away, guest], [card()], ROOMY, 1
    )
    assert ([entry.name for entry, _ in decided.start], decided.unpark) == (["urgent"], [])
    assert plan([], [away], [card()], ROOMY, 1).unpark == ["away"]


@given(st.lists(st.tuples(st.sampled_from([None, 3, 8, 20]), st.integers(0, 1)), max_size=12))
def test_whatever_arrives_no_card_is_overbooked_and_every_job_finishes(arrivals):
    ready, running, finished = [], [], 0
    for turn in range(60):
        for vram, priority in arrivals[turn : turn + 1]:
            ready.append(job(str(turn), vram, position=turn, priority=priority))
        ready.sort(key=lambda entry: entry.rank)
        for entry, gpus in plan(ready, running, [card(0), card(1)], ROOMY, 1).start:
            ready.remove(entry)
            running.append(RunningJob(entry, [gpus[0].uuid]))
        for uuid in ("c0", "c1"):
            sizes = [r.entry.limits.max_vram_bytes or 23 * GIB for r in running if uuid in r.cards]
            assert sum(sizes) <= 23 * GIB
        if running and turn % 3 == 2:
            finished, running = finished + 1, running[1:]
    assert finished == len(arrivals)


def test_a_sharer_that_comes_to_a_card_in_a_temperature_hold_gets_its_turn():
    hot, jitter, tick_s = HotCard(89, 20), random.Random(0), 0.01
    limits = limits_from(Settings({}, Path("/")), ROOMY.total_bytes, shares_gpu=True)
    policies = [AllPolicies(limits), AllPolicies(limits)]
    read_at_s, paused, worked_s = [0, 100], [False, True], [0, 0]
    for tick in range(30_000):
        now_s = tick * tick_s
        hot.advance(tick_s, all(paused))
        for n, policy in enumerate(policies):
            worked_s[n] += tick_s * (now_s > 100 and not paused[n])
            if now_s >= read_at_s[n]:
                gpu = Gpu(uuid="a", temperature_c=round(hot.temperature_c))
                decision = policy.decide(Readings(gpus=[gpu]), now_s)
                is_held = decision.holding and decision.holding.is_pausing
                paused[n] = bool(decision.pause_reasons or is_held)
                read_at_s[n] = now_s + jitter.uniform(0.24, 0.26)
    assert min(worked_s) > 0.5 * max(worked_s) and hot.peak_c < LIMIT_C + 2


@pytest.mark.slow
def test_jobs_share_a_card_by_reservation_across_a_restart_of_the_daemon(
    project, harness, tmp_path
):
    cards = UniqueCards(project, tmp_path)
    refused = harness.submit("x", "--share-gpu", "--max-vram", "24G", expect=2)
    assert "the largest card can give 23.5 GiB" in refused.stderr and not harness.order()
    for name in "abc":
        harness.submit(name, "--share-gpu", "--max-vram", "10G")
    harness.start_daemon()
    assert harness.wait_start("a") == harness.wait_start("b") == "0"
    pid = wait_for(lambda: project.status(harness.folder("b")).get("pid"))
    harness.kill_daemon()
    cards.set(0, processes={pid: 9 * GIB, 1: 100 * MIB}, temperature=80, utilization=100)

    harness.start_daemon()
    harness.wait_reason("c", "(pid 1)")
    status, ids = harness.status(), harness.ids
    assert status.users == {cards.uuids[0]: ids["a"]}
    assert status.reservations == {cards.uuids[0]: {ids["a"]: 10 * GIB, ids["b"]: 10 * GIB}}
    cards.set(0, processes={pid: 9 * GIB})
    harness.wait_reason("c", f"20 GiB of 23.5 GiB reserved by {ids['a']}, {ids['b']}")
    assert project.guard("queue").stdout.count("reserves 10 GiB of VRAM") == 2
    harness.end("a")
    assert harness.wait_start("c") == "0"
    assert harness.manifest("c")["limits"]["gpu_resume_temp_c"] == 80
