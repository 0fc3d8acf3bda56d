"""The programs that start a trainer without being one: shells, launchers and wrappers.

Add a program to the one group that describes it. The sets at the end say what each group means for
parsing a command line and for stopping a run. The keeper imports this module, so it stays light.
"""

import os
from collections.abc import Sequence

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "ash"}
# Like a shell, these run one command after another, but their arguments do not show which.
_TASK_RUNNERS = {"make", "just", "xargs", "parallel"}

# Launchers written in Python, which start one process per rank.
TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
ACCELERATE_LAUNCH = {"accelerate-launch", "accelerate.commands.launch"}
PYTHON_LAUNCHERS = {
    *TORCHRUN,
    *ACCELERATE_LAUNCH,
    *("accelerate", "accelerate.commands.accelerate_cli"),
    *("deepspeed", "deepspeed.launcher.launch", "fabric"),
}
_MPI_LAUNCHERS = {"mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun"}
# Slurm's daemon starts srun's tasks, outside the run's tree. So at a stop srun is signalled as if
# it were the trainer, and forwards the signal.
_SLURM_LAUNCHERS = {"srun"}

# Package managers, as in `uv run`. The first kind uses the project's .venv; the second picks an
# environment by rules of its own.
VENV_RUNNERS = {"uv", "pdm"}
ENVIRONMENT_RUNNERS = {"conda", "mamba", "micromamba", "pixi", "poetry", "pipenv", "hatch", "uvx"}

# Other programs that take a command and stay on as its parent.
_WAITING_WRAPPERS = {"horovodrun", "timeout", "time", "setsid", "xvfb-run"}
# The same, but guard cannot tell where in their arguments the command begins.
_OPAQUE_WRAPPERS = {"flock", "hydra_pmi_proxy"}
# These replace themselves with their command, so they are never found in a process tree.
_EXEC_WRAPPERS = {"env", "nice", "ionice", "nohup", "taskset", "numactl", "stdbuf", "exec"}

# These run beside a trainer and are never one. A stop leaves them running until the trainers have
# exited, and does not take their exit status for the run's.
SIDE_PROGRAMS = {
    *("tensorboard", "tensorboard.main", "mlflow", "wandb-core", "redis-server"),
    *("nvidia-smi", "watch", "tail", "sleep"),
}

_PARENTS = (
    PYTHON_LAUNCHERS | _MPI_LAUNCHERS | VENV_RUNNERS | ENVIRONMENT_RUNNERS | _WAITING_WRAPPERS
)

# In a command line: the program's own options are followed by the command that it starts.
TAKES_A_COMMAND = _PARENTS | _SLURM_LAUNCHERS | _EXEC_WRAPPERS
# In a command line: the program starts its command on the job's other nodes too.
STARTS_OTHER_NODES = _MPI_LAUNCHERS | _SLURM_LAUNCHERS
# At a stop: the process would go on to its next command once a trainer exits.
RUNS_NEXT_COMMAND = SHELLS | _TASK_RUNNERS
# At a stop: the process waits for trainers, and may kill or restart the rest when one fails.
WAITS_FOR_TRAINERS = _PARENTS | _OPAQUE_WRAPPERS


def is_python(program: str) -> bool:
    """Whether a path or name is that of an interpreter, such as `python3.13t`."""
    return os.path.basename(program).rstrip("0123456789.t") in ("python", "pypy")


def count_python_options(arguments: Sequence[str]) -> int:
    """How many of an interpreter's arguments come before its script, module or `-c` code."""
    index = 0
    while index < len(arguments) and arguments[index].startswith("-") and arguments[index] != "-":
        index += 2 if arguments[index] in ("-W", "-X") else 1
    return index
