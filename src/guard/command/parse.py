"""A command line, split into the launchers, the script that they start, and its own arguments."""

import os

from msgspec import Struct

_SHELLS = ("sh", "bash", "dash", "zsh")
_TORCH_LAUNCHERS = (
    *("torchrun", "accelerate", "deepspeed", "fabric"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"),
)
_WRAPPERS = (
    *("mpirun", "mpiexec", "srun", "horovodrun", "uv", "poetry", "pixi", "pdm", "pipenv"),
    *("conda", "mamba", "micromamba", "env", "nice", "ionice", "nohup", "time", "timeout"),
    *("taskset", "numactl", "stdbuf", "xvfb-run", "exec"),
)
_SUBCOMMANDS = ("run", "launch")
_OPERATORS = ("&&", "||", ";", "|", "&", ">", ">>", "2>", "2>&1", "&>")


class Invocation(Struct):
    programs: list[str]  # from the outermost launcher to the script or module
    launcher_arguments: list[str]
    arguments: list[str]

    @property
    def script(self) -> str:
        return self.programs[-1] if self.programs else ""


def is_python(program: str) -> bool:
    return os.path.basename(program).rstrip("0123456789.t") in ("python", "pypy")


def parse_command(command: list[str]) -> Invocation:
    found = Invocation([], [], command)
    while found.arguments:
        program, *rest = found.arguments
        found.programs.append(program)
        name = os.path.basename(program)
        if is_python(name):
            start = _after_python_options(rest)
        elif name in _SHELLS:
            start = next((i for i, word in enumerate(rest) if word[:1] != "-"), len(rest))
            if 0 < start < len(rest) and rest[start - 1].endswith("c"):
                rest[start:] = _training_command(rest[start])
        elif name in _TORCH_LAUNCHERS or name in _WRAPPERS:
            start = _after_launcher_options(rest)
        else:
            found.arguments = rest
            break
        found.launcher_arguments += rest[:start]
        found.arguments = rest[start:]
    return found


def _after_python_options(words: list[str]) -> int:
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] != "-":
        index += 2 if words[index] in ("-W", "-X") else 1
    return index


def _after_launcher_options(words: list[str]) -> int:
    """Launchers have too many options to list, so look for what they start instead."""
    for index, (previous, word) in enumerate(zip(["", *words], words, strict=False)):
        may_be_a_value = previous.startswith("-") and "=" not in previous
        if word.startswith("-") or "=" in word or previous == "--python":
            continue
        if _is_program(word) or previous in ("-m", "--module", "--no-python", "--no_python", "--"):
            return index
        if not may_be_a_value and word not in _SUBCOMMANDS and not word[:1].isdigit():
            return index
    return len(words)


def _is_program(word: str) -> bool:
    name = os.path.basename(word)
    return name.endswith((".py", ".sh")) or is_python(name) or name in _TORCH_LAUNCHERS + _SHELLS


def _training_command(line: str) -> list[str]:
    """The first command in a shell line that runs a script, or nothing."""
    import shlex

    try:
        words = shlex.split(line.replace(";", " ; "), comments=True)
    except ValueError:
        return []
    start = next((i for i, word in enumerate(words) if _is_program(word)), len(words))
    end = next((i for i in range(start, len(words)) if words[i] in _OPERATORS), len(words))
    return words[start:end]
