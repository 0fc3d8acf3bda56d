import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from guard.core.progress import no_progress
from guard.verify.compare import verify_runs
from guard.verify.fields import FieldFilter
from guard.verify.interrupt import add_resume_check
from guard.views.verify import verify_lines

from support.comparing import commit_all, git
from support.project import ROOT
from support.records import make_run, update
from support.trainers import script

RESUME = ["--resume-args", "--resume {checkpoint}"]
# A replay's first attempt waits to be killed, however slow the machine.
IS_FIRST_REPLAY = '"-replay" in os.environ["GUARD_RUN_ID"] and "--resume" not in sys.argv'
STEPPER = f"""
done = int(sys.argv[-1][-4]) if "--resume" in sys.argv and "--deaf" not in sys.argv else 0
for step in range(done + 1, 3):
    save(f"out/step-{{step}}.pt", step=step, seed=step)
    if {IS_FIRST_REPLAY}:
        until("never")
"""


def file_contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "guard-runs" not in path.parts}


def sandboxes(project):
    return [path for path in (project.runs_dir / ".replays").iterdir() if path.is_dir()]


@pytest.mark.slow
def test_it_runs_the_recorded_code_config_and_data_and_leaves_the_project_as_it_is(project):
    environment = project.path / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "editable.pth").write_text(f"{project.path}/src\nimport hook\n")
    hook = f"""
        import importlib.machinery, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                return importlib.machinery.PathFinder.find_spec(name, ["{project.path}/lib"])
        sys.meta_path.append(Finder)
    """
    project.write(packages / "hook.py", hook)
    project.write(".gitignore", "/.venv\n/data/\nout/\n*.toml\n__pycache__\n")
    sources = ["src/listed.py", "lib/hooked/__init__.py", "vendor/inner.py", "local.toml"]
    for name in sources:
        project.write(name, "N = 1\n")
    commit_all(project, "vendor")
    project.write("data/set.txt", "samples")
    project.write("../far/set.txt", "more")
    body = """
        import hooked, listed, vendor.inner
        texts = [open(name).read() for name in (sys.argv[2], "data/set.txt", "../far/set.txt")]
        seed = repr([listed.N, listed.api_key, hooked.N, vendor.inner.N, texts, sys.prefix])
        print("training")
        save(sys.argv[4] + "/step-1.pt", step=1, seed=seed)
    """
    script(project, body)
    commit_all(project)
    project.write("src/listed.py", 'N = 2\napi_key = "Zq81xkP0wLm47vTbR2"\n')
    arguments = ["--config", project.path / "local.toml", "--out", project.path / "out"]
    inputs = ["--input", "data", "--input", "../far"]
    project.guard("exec", "--python", ".venv", *inputs, "train.py", *arguments)
    original = project.latest
    assert b"Zq81" not in (original / "inputs/uncommitted.diff").read_bytes()
    for name in [*sources, "train.py"]:
        project.write(name, 'N = 3\napi_key = "Zq81xkP0wLm47vTbR2"\n')
    commit_all(project)
    before = file_contents(project.path)

    assert "Writes to   the scratch checkout" in project.guard("replay", "--dry-run").stdout
    report = project.json("replay")
    assert (report["ok"], report["comparisons"][0]["verdict"]) == (True, "identical_bytes")
    assert project.manifest()["parent"]["run_id"] == original.name
    assert list(project.manifest()["artifact_hashes"]) == ["output/out/step-1.pt"]
    assert (file_contents(project.path), sandboxes(project)) == (before, [])
    assert "guard-runs" not in git(project, "status", "--short", "--untracked-files")

    project.write("data/set.txt", "others")
    assert "data has changed" in project.guard("replay", "train", expect=125).stderr


@pytest.mark.slow
def test_a_replay_is_mirrored_only_if_it_is_told_to_be(project):
    script(project, 'save("out/step-1.pt", step=1)')
    project.write("guard.toml", 'push = "lab"\n[remotes]\nlab = "../remote"')
    commit_all(project)
    project.guard("exec", "--push", "../remote", "train.py")
    for options, is_mirrored in (([], False), (["--push", "lab"], True)):
        project.guard("replay", "train", *options)
        assert any(project.path.parent.glob("remote/runs/*-replay*")) == is_mirrored


@pytest.mark.slow
def test_without_git_it_says_so_and_puts_back_what_it_overwrote(project):
    project.guard("exec", script(project, 'save("out/step-1.pt", step=1, seed=os.getpid())'))
    before = file_contents(project.path)
    replayed = project.guard("replay", expect=1)
    assert "was not run in a git repository" in replayed.stderr
    assert "first differ at step 1, tensor model.weight" in replayed.stdout
    assert file_contents(project.path) == before


@pytest.mark.slow
def test_a_script_that_joins_its_folder_to_an_absolute_path_cannot_harm_the_original(project):
    body = f'save(Path({str(project.path)!r}, sys.argv[2], "step-1.pt"), step=1, seed=os.getpid())'
    script(project, body)
    commit_all(project)
    project.guard("exec", "train.py", "--out", "out")
    before = file_contents(project.path)
    project.guard("replay", expect=1)
    assert file_contents(project.path) == before


@pytest.mark.slow
def test_what_was_not_recorded_is_named_and_a_failed_replay_keeps_its_checkout(project):
    project.write("table.dat", "\0")
    script(project, 'save("m.pt", seed=open("table.dat").read() + open(sys.argv[1]).read())')
    commit_all(project)
    project.write("table.dat", "\0\0")
    project.write("../extra", "x")
    project.guard("exec", "train.py", "../extra")
    said = project.guard("replay", expect=1).stderr
    for part in ("diff is incomplete", "table.dat", "extra was not recorded", "not verified"):
        assert part in said
    assert Path(project.manifest()["cwd"], "train.py").exists()
    project.latest.rename(project.path.parent / "removed")
    project.guard("replay", "train", "--input", "../extra")
    assert sandboxes(project) == []


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [([], 0, "from step 1: the script resumes exactly"), (["--deaf"], 1, "have started over")],
)
@pytest.mark.slow
def test_an_interrupted_replay_passes_only_if_it_carried_on(project, arguments, code, words):
    script(project, STEPPER)
    commit_all(project)
    project.guard("exec", *RESUME, "train.py", *arguments)
    assert words in project.guard("replay", "--interrupt", expect=code).stdout
    assert [a["state"] for a in project.manifest()["attempts"]] == ["interrupted", "completed"]


@pytest.mark.parametrize("added", [[], ["--lr", "1"]])
def test_the_resume_is_not_blamed_if_the_original_changed_its_arguments(project, added):
    original, replay = (make_run(project, name) for name in "ab")
    [attempt] = original.read_manifest().attempts
    update(original, attempts=[replace(attempt, added_arguments=added)])
    report = replace(verify_runs([original, replay], FieldFilter((), ()), no_progress), ok=False)
    last = verify_lines(add_resume_check(report, original, replay, None))[-1]
    assert ("with other arguments" if added else "the resume is to blame") in last


@pytest.mark.slow
def test_a_replay_that_ends_before_it_is_interrupted_is_not_a_pass(project):
    body = """
        save("out/step-2.pt", step=2)
        if "-replay" not in os.environ["GUARD_RUN_ID"]:
            save("out/step-1.pt", step=1)
    """
    script(project, body)
    commit_all(project)
    project.guard("exec", "train.py")
    assert "--resume-args" in project.guard("replay", "--interrupt", expect=125).stderr
    report = project.json("replay", "--interrupt", *RESUME, expect=1)
    assert (report["ok"], report["comparisons"][0]["ok"]) == (False, True)
    assert "before it could be interrupted" in report["resume"]["unproven"]


@pytest.mark.slow
def test_a_branch_is_replayed_from_the_checkpoint_that_it_started_from(project):
    body = """
        start = Path(sys.argv[-1]).read_bytes() if "--resume" in sys.argv else b""
        save(os.environ["GUARD_OUTPUT_DIR"] + "/m.pt", step=1 + bool(start), seed=start)
    """
    script(project, body)
    commit_all(project)
    project.guard("exec", *RESUME, "train.py")
    project.guard("branch", "train")
    assert "identical in bytes" in project.guard("replay").stdout


def test_a_replay_that_could_prove_nothing_is_refused_before_it_starts(project):
    make_run(project, "live", "running")
    make_run(project, "bare")
    make_run(project, "scored", metrics={"loss": 1})
    for arguments, cause in (
        (["live"], "once it has ended"),
        (["bare"], "no checkpoint or metric"),
        (["scored", "--interrupt"], "nowhere to interrupt"),
    ):
        assert cause in project.guard("replay", *arguments, expect=125).stderr


def replay_example(project, edit, expect):
    source = (ROOT / "examples/train.py").read_text()
    saved = '    print(f"saved {path}", flush=True)\n'
    held = source.replace(saved, f"{saved}    if {IS_FIRST_REPLAY}:\n        signal.pause()\n")
    project.write("train.py", edit(held))
    commit_all(project)
    arguments = ["--steps", "20", "--save-every", "10", "--workers", "0"]
    project.guard("exec", *RESUME, "train.py", *arguments)
    return project.guard("replay", "--interrupt", "--output", "proof.json", expect=expect).stdout


@pytest.mark.trainers
def test_the_example_is_caught_if_it_forgets_its_rng_state(project):
    said = replay_example(project, lambda s: s.replace('torch.set_rng_state(state["rng"])', ""), 1)
    assert "They first differ at step 20, tensor model.0.weight" in said
    report = json.loads((project.path / "proof.json").read_text())
    outcomes = [c["outcome"] for c in report["comparisons"][0]["checkpoints"]]
    assert (outcomes, report["resume"]["from_step"]) == (["identical_bytes", "different"], 10)


@pytest.mark.trainers
def test_the_example_resumes_exactly(project):
    assert "the script resumes exactly" in replay_example(project, lambda source: source, 0)
