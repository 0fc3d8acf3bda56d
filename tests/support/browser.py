"""Real Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000  # it only ends a failing test


@contextmanager
def chromium():
    """The one that $CHROMIUM names, or that is on PATH."""
    names = filter(None, [os.environ.get("CHROMIUM"), "chromium", "google-chrome"])
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "install chromium, or name a Chromium in $CHROMIUM"
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def drawn(page, title):
    """What uPlot has been given of that chart: `x`, and each line's `values` and `high`."""
    return page.evaluate(
        """(title) => {
            const chart = [...charts.values()].find((c) => c.data.title === title);
            if (!chart?.figure.isConnected) return null;
            const [x, ...columns] = chart.plot.data;
            const every = (first) => columns.filter((_, number) => number % 3 === first);
            const { min, max } = chart.plot.scales.x;
            return { x, high: every(0), values: every(2), ends: [min, max] };
        }""",
        title,
    )
