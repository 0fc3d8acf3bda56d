"""Stand-ins for sbatch and scontrol, which answer as those of Slurm 22.05 do."""

import os
import subprocess

from guard.core.atomic import write_atomic

_SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
printf '%s\\0' "$@" > arguments; cat > script; env -0 > environment
if [ -e refusal ]; then cat refusal >&2; exit 1; fi
echo '7;cluster'
"""
# A requeue ends the job's processes.
_SCONTROL = """#!/bin/sh
cd "$(dirname "$0")"
if [ "$1" = show ]; then exec sh job; fi
echo "$@" >> requeues; kill -TERM $PPID
"""
_JOB = """echo "JobId=7 {array}JobName=JobState=PENDING
   UserId=someone(1000) GroupId=someone(1000) MCS_label=N/A
   JobState={state} Reason={reason} Dependency=(null)
   Requeue={requeue} Restarts={restarts} BatchFlag={batch} Reboot=0 ExitCode=0:0
   StartTime={start} EndTime=$(($(date +%s) + {left_s})) Deadline=N/A
   PreemptEligibleTime={start} PreemptTime={preempted}
   WorkDir=/home/someone/a Requeue=0"
"""


class Slurm:
    def __init__(self, project):
        self._project, self.folder = project, project.path.parent / "slurm"
        self.folder.mkdir()
        for name, text in (("sbatch", _SBATCH), ("scontrol", _SCONTROL)):
            write_atomic(self.folder / name, text.encode(), mode=0o755, sync=False)
        project.env["PATH"] = f"{self.folder}:{project.env['PATH']}"
        self._fields = {"array": "", "state": "RUNNING", "reason": "None", "preempted": "None"}
        self._fields |= {"requeue": 1, "restarts": 0, "batch": 1, "start": 1_700_000_000}
        self.set(left_s=86400)

    def enter(self):
        """From now on, the project's commands run inside job 7."""
        self._project.env["SLURM_JOB_ID"] = "7"

    def set(self, **fields):
        self._fields |= fields
        write_atomic(self.folder / "job", _JOB.format(**self._fields).encode(), sync=False)

    def next_round(self):
        fields = self._fields
        self.set(left_s=86400, restarts=fields["restarts"] + 1, start=fields["start"] + 1)
        self.set(state="RUNNING", reason="None", preempted="None")

    def start_submitted(self):
        """Start the script that sbatch was given, with the environment that it had."""
        variables = dict(word.split("=", 1) for word in self._words("environment"))
        variables |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
        command = ["bash", self.folder / "script"]
        return subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL)

    @property
    def arguments(self):
        return self._words("arguments")

    @property
    def requeues(self):
        file = self.folder / "requeues"
        return file.read_text().splitlines() if file.exists() else []

    def _words(self, name):
        return os.fsdecode((self.folder / name).read_bytes()).split("\0")[:-1]
