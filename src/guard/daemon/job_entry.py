"""A job's process, at its first instant: sign the start, and take on the submitter's environment.

Signing is what keeps a job from starting twice. The daemon withdraws only an unsigned start, and
gives no other while the signer lives.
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

# These describe the process's own place, not that of a shell which may be long gone.
_OWN_VARIABLES = (*sd_notify.VARIABLES, "XDG_RUNTIME_DIR", "INVOCATION_ID", "JOURNAL_STREAM")
_DROPPED_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("GUARD_MARK", "GUARD_RUN_DIR"),  # of a run that submitted it, whose end is not this one's
)


def main(state: str, run_id: str, token: str) -> None:
    queue = Queue(Path(state))
    start = queue.amend_start(run_id, token, process=this_supervisor().process)
    if start is None:
        return
    try:
        launch = queue.submission(run_id)
        _become_like_submitter(launch)
        command = worker_command("job-main", queue.state, run_id, token)
        os.execve(command[0], command, _environment(launch, start))
    except GuardError as error:
        queue.amend_start(run_id, token, problem=str(error))
    except OSError as error:
        queue.amend_start(run_id, token, problem=f"{error.filename}: {error.strerror}")


def _become_like_submitter(launch: Submission) -> None:
    os.chdir(launch.cwd)
    os.umask(launch.umask)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(launch.open_files, most), most))
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # ignored after `nohup … &`
        signal.signal(number, signal.SIG_DFL)


def _environment(launch: Submission, start: JobStart) -> dict[str, str]:
    left_out = (*_OWN_VARIABLES, *_DROPPED_VARIABLES)
    environment = {k: v for k, v in launch.environment.items() if k not in left_out}
    own = {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}
    return environment | own | start.variables
