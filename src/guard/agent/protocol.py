"""How guard and the agent talk: through files in a folder that lasts for one attempt.

    plan.json     guard     what to resume from; only a resumed attempt has one
    request.json  guard     asks for a snapshot, with REQUEST_SIGNAL
    PID.jsonl     a process its reports, each an object with a `kind`
    PID.progress  a trainer its step, overwritten about once a second
    stacks.txt    any       its stack, appended on STACK_SIGNAL; guard asks one at a time

A snapshot is a folder with a *part* for each trainer: NAME.json, written last, describes the files
in NAME/. It is whole when it has as many parts as each of them says.
"""

import os

FOLDER_VARIABLE = "GUARD_AGENT"
PIN_VARIABLE = "GUARD_PIN"  # see pinned.py
PLAN = "plan.json"
REQUEST = "request.json"
STACKS = "stacks.txt"
RUN = "../.."  # the run's folder, where two files last from one attempt to the next
SAVES = f"{RUN}/framework_saves.jsonl"  # see frameworks/call_sites.py
ENDED = f"{RUN}/ended_trainers.txt"  # see identity.py
REPORTS_SUFFIX, PROGRESS_SUFFIX = ".jsonl", ".progress"

REQUEST_SIGNAL = 23  # SIGURG, which a process without the agent ignores
STACK_SIGNAL = 61  # SIGRTMAX-3, which would kill one: guard first checks that it is handled

SNAPSHOT_FORMAT = 1
WEIGHTS_KEY = "state_dicts"  # in the file of a plain loop; its other key is "loop_state"
REFUSED_STATUS = 125

_FOLDER = os.environ.get(FOLDER_VARIABLE, "")  # read once: a script may clear its environment


def path(name: str) -> str:
    """In a process of a run, the path of one of these files."""
    return f"{_FOLDER}/{name}"
