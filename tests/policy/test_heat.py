import math
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from guard.policy.gpu import temperatures
from guard.policy.readings import Heat, Readings
from guard.runs.records import Gpu

from support.hot_card import CARDS, FULL_POWER_W, LIMIT_C, HotCard, simulate
from support.policies import AllPolicies, story


def hot(temperature_c, slowdown_c=95, operating_c=None):
    card = Gpu(uuid="a", index=0, temperature_c=temperature_c, slowdown_temperature_c=slowdown_c)
    card.max_operating_temperature_c = operating_c
    return Readings(gpus=[card])


FIRST_PAUSE = {-20: 82, -10: 70}


@pytest.mark.parametrize(
    ("timeline", "expected"),
    [
        ({0: 81, 1: 82, 2: 70, 6: 76, 7: 75}, "run pause pause pause run"),
        ({0: 82, 100: None, 200: 60}, "pause pause run"),
        ({0: 86, 1: 87}, "pause stop:gpu_temp"),
        (FIRST_PAUSE | {0: 82, 1: 81, 2: 80, 3: 74}, "pause run hold hold hold run"),
        (FIRST_PAUSE | {0: 82, 3: 81, 4: 81, 20: 76}, "pause run hold hold pause pause"),
        (FIRST_PAUSE | {0: 82, 1: None, 4: None}, "pause run hold hold pause"),
        (FIRST_PAUSE | {0: 82, 0.3: 84, 1: 87}, "pause run hold pause stop:gpu_temp"),
    ],
)
def test_heat(limits, timeline, expected):
    assert story(AllPolicies(limits()), [(s, hot(c)) for s, c in timeline.items()]) == expected


@pytest.mark.parametrize("flags", [{"no_gpu_hold": "true"}, {"gpu_resume_temp": "75"}])
@given(readings=st.lists(st.none() | st.integers(60, 86), max_size=80))
def test_with_no_hold_no_pause_is_brief_or_ends_warm(limits, flags, readings):
    policy = AllPolicies(limits(**flags))
    held = [bool(policy.decide(hot(c), now_s).pause_reasons) for now_s, c in enumerate(readings)]
    assert all(paused for paused, c in zip(held, readings, strict=True) if c and c >= 82)
    for now_s, (before, after) in enumerate(pairwise(held), 1):
        if before and not after:
            assert readings[now_s] <= 75
            assert held[now_s - 5 : now_s] == [True] * 5


@given(st.lists(st.none() | st.integers(70, 86), max_size=80))
def test_a_run_never_goes_on_while_its_card_reads_the_limit(limits, readings):
    timeline = [(tick / 2, hot(c)) for tick, c in enumerate(readings)]
    words = story(AllPolicies(limits()), timeline).split()
    assert all(word != "run" for word, c in zip(words, readings, strict=True) if c and c >= 82)


@pytest.mark.parametrize("whole", [round, math.floor])
@pytest.mark.parametrize("drain_s", [0, 0.3, 0.75])
@pytest.mark.parametrize("figures", CARDS)
def test_a_hold_gets_nearly_all_the_work_that_the_limit_allows(limits, figures, drain_s, whole):
    card = HotCard(*figures, drain_s)
    decisions = list(simulate(card, limits(), 400, whole=whole))
    assert card.worked_s / 400 > card.best_share - 0.05
    assert card.peak_c < LIMIT_C + 1
    assert not any(decision.pause_reasons for decision in decisions[len(decisions) // 4 :])


def test_a_hold_tells_its_cost_and_lets_go_when_the_card_stays_cool(limits):
    card, policy = HotCard(89, 20), AllPolicies(limits())
    *_, last = simulate(card, None, 200, policy=policy)
    assert last.holding.duty_fraction == pytest.approx(card.best_share, abs=0.05)
    share, watts = re.search(r"for (\d+)% .* -i 0 -pl (\d+)`", last.warnings["gpu_hold"]).groups()
    assert int(share) == pytest.approx(100 * (1 - card.best_share), abs=5)
    assert int(watts) == pytest.approx(FULL_POWER_W * (0.2 + 0.8 * card.best_share), abs=15)

    card.settles_at_c = 70
    held = [bool(one.holding) for one in simulate(card, None, 70, policy=policy, start_s=200)]
    assert (held[0], held[-1]) == (True, False)
    assert held == sorted(held, reverse=True)


def test_another_pause_is_no_part_of_what_a_hold_costs(limits):
    policy = AllPolicies(limits())
    story(policy, [(s, hot(c)) for s, c in (FIRST_PAUSE | {0: 82, 1: 75, 2: 75}).items()])
    for now_s in range(3, 100):
        decision = policy.decide(replace(hot(40), is_paused=True), now_s)
        assert (decision.holding.duty_fraction, decision.warnings) == (None, {})
    assert policy.decide(hot(70), 100).holding.duty_fraction == 1


def test_a_card_that_gets_hot_in_another_pause_is_not_said_to_be_held(limits):
    policy = AllPolicies(limits())
    story(policy, [(s, hot(c)) for s, c in FIRST_PAUSE.items()])
    decision = policy.decide(replace(hot(83), is_paused=True), 0)
    assert ([reason.kind for reason in decision.pause_reasons], decision.holding) == (
        ["gpu_temp"],
        None,
    )


@pytest.mark.parametrize(("last_c", "expected"), [(82, "hold hold run"), (75, "run run run")])
def test_the_time_in_which_guard_was_suspended_tells_a_hold_nothing(limits, last_c, expected):
    policy = AllPolicies(limits())
    story(policy, [(s, hot(c)) for s, c in (FIRST_PAUSE | {0: 82, 1: last_c, 2: last_c}).items()])
    after_fg = [(100, replace(hot(last_c), is_paused=True)), (100.2, hot(40)), (101, hot(40))]
    assert story(policy, after_fg) == expected
    assert policy.decide(hot(40), 102).holding


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ((95, None), (90, 83, 95)),
        ((89, 87), (84, 77, 89)),
        ((95, 88), (86, 79, 95)),
        ((None, 90), (85, 78, 90)),
        ((None, None), (82, 75, 87)),
    ],
)
def test_auto_stays_under_each_threshold_and_says_if_there_is_none(limits, thresholds, expected):
    auto, readings = limits(gpu_pause_temp="auto"), hot(50, *thresholds)
    assert temperatures(auto, readings.gpus[0]) == expected
    warnings = AllPolicies(auto).decide(readings, 0).warnings
    assert ("gpu_no_threshold" in warnings) == (thresholds == (None, None))


def test_auto_pauses_under_an_abort_temperature_that_was_given(limits):
    auto = limits(gpu_pause_temp="auto", gpu_abort_temp="85")
    assert temperatures(auto, hot(50, 95, 93).gpus[0]) == (80, 73, 85)


def test_auto_is_suggested_to_a_run_that_is_often_paused(limits):
    policy = AllPolicies(limits(no_gpu_hold="true"))
    warnings = [policy.decide(hot(70 if s % 2 else 83), s * 10).warnings for s in range(9)]
    assert not any(warnings[:-1])
    assert "--gpu-pause-temp auto" in warnings[-1]["gpu_often_paused"]


def test_the_cpu_and_the_board_pause_a_run_only_if_asked(limits):
    heats = [(89, 50), (90, 50), (70, 50), (84, 50), (83, 90), (None, None), (60, 60)]
    timeline = [(3 * n, Readings(heat=Heat(*heat))) for n, heat in enumerate(heats)]
    assert set(story(AllPolicies(limits()), timeline).split()) == {"run"}
    policy = AllPolicies(limits(cpu_pause_temp="90"))
    assert story(policy, timeline) == "run pause pause pause pause pause run"
    assert "cannot be enforced" in str(policy.decide(Readings(heat=Heat()), 99).warnings)
