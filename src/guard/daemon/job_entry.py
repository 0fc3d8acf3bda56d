"""The first stage of a job's process: confirm the start, then exec `job_main` as submitted.

Confirming, which records this process in the queue, keeps a job from starting twice. The daemon
withdraws only a pending start, and gives no other while the recorded process lives.
"""

import os
import resource
import signal
from pathlib import Path

from guard.core.errors import GuardError
from guard.daemon.queue import JobStart, Queue, Submission
from guard.process import sd_notify
from guard.process.worker import worker_command
from guard.runs.run import this_supervisor

# Taken from this process and not from the submitter, whose login session may have ended.
_OWN_VARIABLES = (*sd_notify.VARIABLES, "XDG_RUNTIME_DIR", "INVOCATION_ID", "JOURNAL_STREAM")
_DROPPED_VARIABLES = (
    # `sensors.gpu.VISIBILITY_VARIABLES`, which would take 5 ms to import. A test checks the copy.
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("GUARD_MARK", "GUARD_RUN_DIR"),  # if a run submitted the job, its end must not kill the job
)


def main(state: str, run_id: str, token: str) -> None:
    queue = Queue(Path(state))
    start = queue.amend_start(run_id, token, process=this_supervisor().process)
    if start is None:
        return
    try:
        submission = queue.submission(run_id)
        _apply_process_settings(submission)
        command = worker_command("job-main", queue.state, run_id, token)
        os.execve(command[0], command, _environment(submission, start))
    except GuardError as error:
        queue.amend_start(run_id, token, problem=str(error))
    except OSError as error:
        queue.amend_start(run_id, token, problem=f"{error.filename}: {error.strerror}")


def _apply_process_settings(submission: Submission) -> None:
    os.chdir(submission.cwd)
    os.umask(submission.umask)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(submission.open_files, hard_limit), hard_limit))
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # ignored after `nohup … &`
        signal.signal(number, signal.SIG_DFL)


def _environment(submission: Submission, start: JobStart) -> dict[str, str]:
    left_out = (*_OWN_VARIABLES, *_DROPPED_VARIABLES)
    environment = {k: v for k, v in submission.environment.items() if k not in left_out}
    own = {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}
    return environment | own | start.variables
