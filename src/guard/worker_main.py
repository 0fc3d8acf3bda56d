"""The entry point of every worker process: `python -m guard.worker_main NAME [ARGUMENT…]`.

Each worker imports only its own module, so that it starts quickly and stays small.
"""

import sys
from types import ModuleType
from typing import assert_never, cast

from guard.process.worker import WorkerName


def main(name: WorkerName, *arguments: str) -> None:
    match name:
        case (
            "checkpoints" | "storing" | "snapshots" | "provenance" | "neighbours" | "push" | "wandb"
        ):
            _serve_supervisor(name)
        case "wandb-sdk":
            from guard.remotes.wandb import sdk_main

            sdk_main.main()
        case "cuda-checkpoint":
            from guard.process import cuda_checkpoint

            cuda_checkpoint.main(*arguments)
        case "cgroup-probe":
            from guard.machine.profile import probe_cgroup

            probe_cgroup()
        case "job-entry":
            from guard.daemon import job_entry

            job_entry.main(*arguments)
        case "job-main":
            from guard.daemon import job_main

            job_main.main(*arguments)
        case "job-recovery":
            from guard.daemon import job_recovery

            job_recovery.main(*arguments)
        case "notify":
            from guard.notifications import main as notifications

            notifications.main()
        case _:
            assert_never(name)


def _serve_supervisor(name: WorkerName) -> None:
    if name == "checkpoints":
        # It lasts as long as the run. msgspec, its one library, needs no other, yet imports
        # this one if it is installed, which with its own imports takes 1.5 MiB.
        sys.modules["typing_extensions"] = cast(ModuleType, None)
    from guard.supervisor import worker_tasks as tasks

    match name:
        case "checkpoints":
            tasks.serve(name, tasks.track_checkpoints_and_metrics)
        case "storing":
            tasks.serve(name, tasks.store_checkpoints)
        case "snapshots":
            tasks.serve(name, tasks.check_snapshots)
        case "provenance":
            tasks.serve(name, tasks.capture_provenance)
        case "neighbours":
            tasks.serve(name, tasks.finish_lost_runs)
        case "push":
            from guard.remotes import mirror

            tasks.serve(name, tasks.upload_with(mirror.follow))
        case "wandb":
            from guard.remotes.wandb import logger

            tasks.serve(name, tasks.upload_with(logger.follow))


if __name__ == "__main__":
    main(cast(WorkerName, sys.argv[1]), *sys.argv[2:])
