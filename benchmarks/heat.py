"""What a run gets done on a card that cannot run flat out, by the model in tests/support."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from bench import SILENT, row, run_sections, scratch_project

from guard.runs.records import Limits

from support import trainers
from support.hot_card import CARDS, LIMIT_C, HotCard, heating, simulate
from support.nvml import Cards

WARM_UP_S, WINDOW_S = 60, 120
WAYS = {"long pauses": (False, 0), "held": (True, 0), "held, 0.75 s to drain": (True, 0.75)}


def report(measure):
    """`measure` gives a card's share of the time, and whether it is held is its second argument."""
    for figures in CARDS:
        cards = [HotCard(*figures, drain_s) for _, drain_s in WAYS.values()]
        with ThreadPoolExecutor(len(cards)) as pool:
            shares = pool.map(measure, cards, (is_held for is_held, _ in WAYS.values()))
        row("{} °C, {} s".format(*figures), f"{cards[0].best_share:.1%} is possible")
        for way, card, share in zip(WAYS, cards, shares, strict=True):
            row(f"  {way}", f"{share:.1%}, peak {card.peak_c - LIMIT_C:+.1f} °C")


def policy():
    """The policy alone, for an hour"""

    def measure(card, is_held):
        limits = Limits(gpu_pause_temp_c=LIMIT_C, gpu_resume_temp_c=75, gpu_hold=is_held)
        list(simulate(card, limits, 3600))
        return card.worked_s / 3600

    report(measure)


def live():
    """guard itself with four processes, for two minutes after one to warm up"""

    def measure(card, is_held):
        with scratch_project() as project:
            cards = Cards(project, project.path.parent)
            options = [] if is_held else ["--no-gpu-hold"]
            trainers.start(project, trainers.FAMILY, *options, **SILENT)
            with heating(card, cards, psutil.Process(project.status()["pid"])):
                time.sleep(WARM_UP_S)
                before_s = card.worked_s
                time.sleep(WINDOW_S)
                return (card.worked_s - before_s) / WINDOW_S

    report(measure)


if __name__ == "__main__":
    run_sections([policy, live])
