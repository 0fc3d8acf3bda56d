"""Random sequences of what people do, checked against a simple model of who wrote what.

Every save has a step of its own, so a step says who wrote it. After each action, every command
must name each run's last good save, and be able to give back its bytes.

A failing seed replays with: pytest -m '' 'tests/test_model.py::test_the_last_good_holds[SEED]'
"""

import random
import re
import shutil
from contextlib import chdir
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from guard.cli.main import guard
from guard.core.errors import GuardError

from support import obedient
from support.settling import kill_all_at_once, wait_until_quiet
from support.waiting import wait_for

SEQUENCES_IN_CI, SEQUENCES = 8, 1000
ACTIONS = 12
MAX_RUNS = 3

LAYOUTS = [
    ["last.safetensors"],
    ["ckpt_{step}.safetensors"],
    ["ckpt_rank0.safetensors", "ckpt_rank1.safetensors"],
]


@dataclass
class Save:
    step: int
    paths: list[Path]  # in the project

    @property
    def contents(self):
        return [obedient.checkpoint_bytes(self.step, part=n) for n in range(len(self.paths))]


@dataclass
class Run:
    id: str
    folder: Path  # in the project
    layout: list[str]
    trainer: obedient.Trainer | None
    good: list[Save] = field(default_factory=list)
    completed: bool = False
    # A completed run keeps no copy of a numbered file, so whoever writes over that destroys it.
    exposed: bool = False

    def paths(self, step):
        return [self.folder / name.format(step=step) for name in self.layout]


class Sequence:
    def __init__(self, project, seed):
        self.project, self.random = project, random.Random(seed)
        self.steps = count(10, 10)
        self.runs, self.started = [], 0
        self.scratch = project.path.parent / "scratch"
        obedient.install(project)

    @property
    def live(self):
        return [run for run in self.runs if run.trainer]

    @property
    def ended(self):
        return [run for run in self.runs if not run.trainer]

    def act(self):
        """Do one of the things that can be done now."""
        saved = [run for run in self.runs if run.good and not run.exposed]
        resumable = [run for run in self.ended if run.good and not run.completed]
        choices = [
            (self.start, 2 if self.live else 8, [None] * (self.started < MAX_RUNS)),
            (self.save, 10, self.live),
            (self.save_badly, 4, self.live),
            (self.run_bare_program, 3, self.runs),
            (self.check_out_beside, 2, self.live if saved else []),
            (self.end, 4, [run for run in self.live if run.good]),
            (self.resume, 6, [run for run in resumable if not self.shares_files(run)]),
            (self.move_project, 2, [None] * bool(self.runs and not self.live)),
            (self.remove, 1, self.ended),
        ]
        if possible := [choice for choice in choices if choice[2]]:
            action, _, runs = self.random.choices(possible, [c[1] for c in possible])[0]
            run = self.random.choice(runs)
            print(f"\n# {action.__name__} {run.id if run else ''}")
            action(run)
            wait_until_quiet(*(run.trainer.process.pid for run in self.live))

    def shares_files(self, run):
        """Whether a live run saves there too, or may be guessed to, so that guard would refuse."""
        places = [(other.folder, other.layout) for other in self.live]
        return (run.folder, run.layout) in places or not all(other.good for other in self.live)

    def start(self, _):
        """Start a script, which is often one that has been run before."""
        self.started += 1
        folder, layout = self.random.choice(["checkpoints", "out", "own"]), self.choose_layout()
        arguments = {"checkpoints": [], "out": ["--out", "out"], "own": ["--out", "{output_dir}"]}
        options = ["--name", f"run{self.started}", "--resume-args=--resume {checkpoint}"]
        trainer = self.launch("exec", *options, "train.py", *arguments[folder])
        run_id = trainer.hello["run"]
        place = Path("guard-runs", run_id, "output") if folder == "own" else Path(folder)
        self.runs.append(Run(run_id, place, layout, trainer))
        print(run_id, place, layout)

    def choose_layout(self):
        return self.random.choice([*LAYOUTS, *(run.layout for run in self.runs)])

    def launch(self, *command):
        return obedient.Trainer(self.project, lambda env: self.project.start(*command, env=env))

    def save(self, run):
        step = next(self.steps)
        print(step)
        run.trainer.save(run.paths(step), step)
        run.good.append(Save(step, run.paths(step)))
        self.note_overwritten(run.paths(step))
        # Until it has been copied, a save can be lost.
        wait_for(lambda: (self.status(run).get("protected_checkpoint") or {}).get("step") == step)

    def save_badly(self, run):
        kinds = ["torn", "nan", *["one rank"] * (len(run.layout) > 1 and bool(run.good))]
        step, kind = next(self.steps), self.random.choice(kinds)
        print(step, kind)
        paths = run.paths(step)[:1] if kind == "one rank" else run.paths(step)
        run.trainer.save(paths, step, kind.replace("one rank", "whole"))
        self.note_overwritten(paths)

    def run_bare_program(self, run):
        """Without guard, save just what the run's script would, or write over its last save."""
        step = next(self.steps)
        paths = self.random.choice([run.paths(step), *(save.paths for save in run.good[-1:])])
        print(step, paths)
        for part, path in enumerate(paths):
            obedient.write(self.project.path / path, step, part=part)
        self.note_overwritten(paths)

    def note_overwritten(self, paths):
        for run in self.ended:
            is_numbered = "{step}" in run.layout[0]
            has_no_copy = run.completed and (is_numbered or run.folder.name == "output")
            run.exposed |= has_no_copy and bool(set(paths) & set(run.good[-1].paths))

    def check_out_beside(self, run):
        source = self.random.choice([o for o in self.runs if o.good and not o.exposed])
        suffix = "" if len(source.layout) > 1 else ".safetensors"
        target = run.folder / f"ckpt_{next(self.steps)}{suffix}"
        print(source.id, target)
        assert self.command("store", "checkout", source.id, "--to", target).exit_code == 0

    def end(self, run):
        way = self.random.choice(["complete", "crash", "stop", "kill guard", "kill all"])
        print(way)
        trainer, run.trainer, run.completed = run.trainer, None, way == "complete"
        if way in ("complete", "crash"):
            trainer.exit(int(way == "crash"))
            return
        if way == "stop":
            trainer.process.terminate()
        elif way == "kill guard":
            trainer.process.kill()
            wait_for(lambda: self.status(run)["state"] == "lost")
        else:
            kill_all_at_once(trainer.process.pid)
        trainer.wait()
        if way == "kill all" and self.random.random() < 0.5:
            self.run_bare_program(run)  # before any command has found the run to be lost

    def resume(self, run):
        run.trainer, last = self.launch("resume", run.id), run.good[-1]
        given = Path(run.trainer.hello["checkpoint"])
        assert Path(run.trainer.hello["cwd"]) == self.project.path
        paths = [self.project.path / path for path in last.paths]
        assert given in paths
        assert [path.read_bytes() for path in paths] == last.contents

    def move_project(self, _):
        project = self.project
        project.path = project.path.rename(project.path.with_name(f"moved{next(self.steps)}"))
        project.runs_dir = project.path / "guard-runs"

    def remove(self, run):
        assert self.command("rm", run.id).exit_code == 0
        self.runs.remove(run)

    def check(self):
        for run in self.runs:
            expected = [save.step for save in run.good[-1:]] or [None]
            if run.exposed:
                expected = [None, *(save.step for save in run.good)]
            named = {
                "checkout": self.step_checked_out(run),
                "show": self.step_in(self.shown(run), "Last good"),
                "status": self.step_in_status(run),
            }
            if not run.good and re.search("Last good .*guessed", self.shown(run)):
                continue  # with no save of its own, it might be saving through docker
            assert len(set(named.values())) == 1, (run.id, named)
            assert named["checkout"] in expected, (run.id, named)

    def shown(self, run):
        return self.command("show", run.id).output

    def step_checked_out(self, run):
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        if self.command("store", "checkout", run.id, "--to", self.scratch).exit_code:
            return None
        found = [path.read_bytes() for path in sorted(self.scratch.rglob("*.safetensors"))]
        return next((save.step for save in run.good if save.contents == found), "not its own")

    def step_in_status(self, run):
        text = self.command("status", run.id).output
        return self.step_in(text, "Last good" if "Last good" in text else "Checkpoint")

    def step_in(self, text, label):
        found = re.search(rf"^\s*{label} .*?\bstep ([\d,]+)", text, re.M)
        return found and int(found[1].replace(",", ""))

    def status(self, run):
        return self.project.status(self.project.runs_dir / run.id)

    def command(self, *arguments):
        """Run a command in this process, which is many times quicker."""
        with chdir(self.project.path):
            done = CliRunner().invoke(guard, list(map(str, arguments)), env={"COLUMNS": "300"})
        assert isinstance(done.exception, GuardError | SystemExit | None), done.exception
        return done


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.slow if seed < SEQUENCES_IN_CI else pytest.mark.soak)
        for seed in range(SEQUENCES)
    ],
)
def test_the_last_good_holds(project, seed):
    sequence = Sequence(project, seed)
    for _ in range(ACTIONS):
        sequence.act()
        sequence.check()
