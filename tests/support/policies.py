"""A run's policies, asked in turn as the supervisor's loop asks them."""

from msgspec.structs import replace

from guard.policy.decide import policies
from guard.policy.readings import Decision


class AllPolicies:
    def __init__(self, limits):
        self._policies = policies(limits).values()

    def decide(self, readings, now_s, *, stopping=False):
        decision = Decision()
        for policy in self._policies:
            policy.decide(replace(readings, stopping=stopping), now_s, decision)
        return decision


def story(policy, timeline):
    """What it does at each of these times and readings, in words."""
    return " ".join(_word(policy.decide(readings, now_s)) for now_s, readings in timeline)


def _word(decision):
    if decision.stop:
        return f"stop:{decision.stop.kind}"
    if decision.pause_reasons:
        return "pause"
    return "hold" if decision.holding and decision.holding.is_pausing else "run"
