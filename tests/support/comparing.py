"""Runs to compare, written directly, and a repository for them to have come from."""

import subprocess

from support.checkpoint_files import torch_bytes
from support.records import add_checkpoint, make_run


def run_with(project, name, seeds, *, padding=b"", **fields):
    """`seeds` maps a step to the seed of its weights. `padding` changes only the bytes."""
    run = make_run(project, name, **fields)
    for step, seed in seeds.items():
        data = torch_bytes(step=step, seed=seed)
        data = data[:-2] + len(padding).to_bytes(2, "little") + padding  # as the zip's comment
        add_checkpoint(run, project.path / name / f"step-{step}.pt", data, step=step)
    return run


def git(project, *arguments, cwd="."):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.check_output(command, cwd=project.path / cwd, env=project.env, text=True)


def commit_all(project, cwd="."):
    git(project, "init", "--quiet", cwd=cwd)
    git(project, "add", "--all", cwd=cwd)
    git(project, "commit", "--quiet", "--message", "Work", cwd=cwd)
