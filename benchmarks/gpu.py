"""guard on the first real NVIDIA card, which must be idle. It needs a CUDA build of torch."""

import time

import pynvml
from agent import slowdown
from bench import SILENT, row, run_sections, scratch_project

WARM_UP_S, WINDOW_S = 25, 35
UNDER_SETTLED_C = 5

# It keeps the given seconds of work queued on the card, and prints how much has been done.
FLAT_OUT = """
import collections, sys, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
queued, done = collections.deque(), 0
while True:
    for _ in range(10):
        a @ a
    queued.append(torch.cuda.Event())
    queued[-1].record()
    if len(queued) > int(sys.argv[1]):
        queued.popleft().synchronize()
        done += 1
        print(done, file=open("done", "a"))
"""


def work_and_heat(*options, queued=2):
    """Batches of ten products each second, and the card's temperatures at 50 Hz."""
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    with scratch_project() as project:
        project.start("exec", *options, project.write("train.py", FLAT_OUT), queued, **SILENT)
        done = project.wait_file("done")
        time.sleep(WARM_UP_S)
        before, until_s, heat = len(done.read_text().split()), time.monotonic() + WINDOW_S, []
        while time.monotonic() < until_s:
            heat.append(pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU))
            time.sleep(0.02)
        return (len(done.read_text().split()) - before) / WINDOW_S, heat


def hold():
    """Matrix products under a limit that is below where the card would settle"""
    pynvml.nvmlInit()
    flat_out, heat = work_and_heat("--gpu-pause-temp", "auto")
    limit_c = max(heat) - UNDER_SETTLED_C
    row("flat out", f"{max(heat)} °C, so the limit is {limit_c}")
    ways = [("long pauses", ["--no-gpu-hold"], 2), ("held", [], 2)]
    for way, options, queued in [*ways, ("held, 0.75 s to drain", [], int(0.75 * flat_out))]:
        work, heat = work_and_heat("--gpu-pause-temp", limit_c, *options, queued=queued)
        row(way, f"{work / flat_out:.1%} of the work, peak {max(heat) - limit_c:+} °C")


def slowdown_on_gpu():
    """As agent.py's `slowdown`, for a step on the card whose time is mostly Python's"""
    slowdown(steps=40, device="cuda")


if __name__ == "__main__":
    run_sections([hold, slowdown_on_gpu])
