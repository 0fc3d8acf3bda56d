"""What the agent costs a script. Name sections to run only those."""

import json

from bench import row, run_sections, scratch_project

STARTS = """
import json, os, statistics, subprocess, sys, time
bare = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "GUARD_AGENT")}
def start_s(environment):
    began_s = time.perf_counter()
    subprocess.run([sys.executable, "-c", sys.argv[1]], env=environment, check=True)
    return time.perf_counter() - began_s
pairs = [(start_s(bare), start_s(os.environ)) for _ in range(201)]
print(json.dumps([statistics.median(times) for times in zip(*pairs)]))
"""


def start():
    """A Python's start with the agent and without, median of 201 alternating pairs"""
    for code in ("pass", "import argparse, random; argparse.ArgumentParser().parse_args()"):
        with scratch_project() as project:
            printed = project.guard("exec", project.write("starts.py", STARTS), code).stdout
        bare_s, agent_s = json.loads(printed)
        added = f"{(agent_s - bare_s) * 1000:+.1f} ms to {bare_s * 1000:.1f}"
        row(code.partition(";")[0], f"{added} ({agent_s / bare_s:.2f} ×)")


SECTIONS = [start]

if __name__ == "__main__":
    run_sections(SECTIONS)
