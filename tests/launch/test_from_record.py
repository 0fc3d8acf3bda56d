import shlex
import sys

import pytest
from msgspec.structs import replace

from guard.command.edit import with_options
from guard.core.errors import GuardError
from guard.launch.from_record import Secrets, absolute_option, recorded_job, secrets_in
from guard.launch.overwrite_check import plan_output
from guard.launch.resume_args import resume_arguments
from guard.runs.records import Parent
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.supervisor.job import Job

from support.records import add_checkpoint, make_run, update

HUGGING_FACE = "HfArgumentParser(A); trainer.train(resume_from_checkpoint=a.resume_from_checkpoint)"


def job_of(project, line, **flags):
    return Job(command=shlex.split(line), settings=Settings(flags, project.path), environment={})


@pytest.mark.parametrize(
    ("command", "added", "result"),
    [
        ("t.py --resume old --lr 1", "--resume C", "t.py --resume C --lr 1"),
        ("t.py --resume-from=old data", "--resume_from C", "t.py --resume_from C data"),
        ("t.py --resume --amp", "--resume C", "t.py --resume C --amp"),
        ("t.py --resume a --resume b", "--resume C", "t.py --resume C"),
        ("t.py --ckpt epoch=3.ckpt", "--ckpt C", "t.py --ckpt C"),
        ("t.py +ckpt=old lr=1", "+ckpt=C", "t.py +ckpt=C lr=1"),
        ("t.py --set lr=1", "--set ckpt=C", "t.py --set lr=1 --set ckpt=C"),
        ("t.py --auto data", "--auto", "t.py --auto data"),
        ("torchrun --role a t.py", "--role C", "torchrun --role a t.py --role C"),
        ("bash -lc 'cd x && python t.py'", "-r C", "bash -lc 'cd x && python t.py -r C'"),
    ],
)
def test_an_option_takes_the_place_of_an_older_one(project, command, added, result):
    assert with_options(shlex.split(command), project.path, added.split()) == shlex.split(result)


def test_a_remote_that_is_given_now_is_relative_to_where_it_was_typed(project, monkeypatch):
    monkeypatch.chdir(project.write("sub/file").parent)
    assert absolute_option("push", "../nas") == str(project.path / "nas")
    kept = ["lab", "none", "s3://bucket/runs"]
    assert [absolute_option("push", remote) for remote in kept] == kept


@pytest.mark.parametrize("command", ["sh -c 'python t.py | tee log'", "bash run.sh"])
def test_arguments_that_would_not_reach_the_script_are_refused(project, command):
    project.write("run.sh", "python t.py")
    with pytest.raises(GuardError, match=r"cannot add|ignores its arguments"):
        with_options(shlex.split(command), project.path, ["--resume", "C"])


@pytest.mark.parametrize(
    ("command", "first_run"),
    [
        ("t.py --resume {checkpoint} -v", ["t.py", "-v"]),
        ("t.py --resume={checkpoint} ckpt={checkpoint}", ["t.py"]),
        ("t.py --amp {checkpoint}", ["t.py", "--amp", ""]),
        ("t.py ckpt=${checkpoint}", ["t.py", "ckpt=${checkpoint}"]),
    ],
)
def test_a_first_run_goes_without_its_checkpoint_option(project, command, first_run):
    assert job_of(project, command).arguments(RunFolder(project.path)) == first_run


@pytest.mark.parametrize(
    ("command", "text", "first"),
    [
        ("accelerate launch t.py", HUGGING_FACE, "--resume_from_checkpoint"),
        ("python -m t", HUGGING_FACE, "--resume_from_checkpoint"),
        ("t.py", "HfArgumentParser(A); trainer.train()", None),
        ("t.py fit", "LightningCLI(Model)", "--ckpt_path"),
        ("t.py", "LightningCLI(Model, run=False)", None),
        ("t.py", "import lightning; add('--ckpt-path'); fit(ckpt_path=a.ckpt_path)", "--ckpt-path"),
        ("t.py", "import os, lightning; '--ckpt_path'; f(ckpt_path=a.ckpt_path)", "--ckpt_path"),
        ("t.py", "import lightning; add('--ckpt_path'); load_weights(a.ckpt_path)", None),
        ("yolo train", "", "resume=True"),
    ],
)
def test_a_recipe_applies_only_if_the_script_would_heed_it(project, command, text, first):
    project.write("t.py", text)
    assert (resume_arguments(job_of(project, command), None) or [None])[0] == first


def test_each_marker_gets_its_own_value_and_none_is_left():
    secrets, words = Secrets(["url-password=a", "URL_PASSWORD=b"]), ["<redacted>@x", "<redacted>@y"]
    assert secrets.filled(words, ["url_password"] * 2, "it") == ["a@x", "b@y"]
    with pytest.raises(GuardError, match="does not explain"):
        secrets.filled(words, ["url_password"], "it")
    with pytest.raises(GuardError, match="KEY=VALUE"):
        Secrets(["only-a-key"])


@pytest.mark.parametrize("text", ['{"lr": 1, "api_key": "a.b*c9"}', "\ufeffapi_key: a.b*c9\r\n"])
def test_a_secret_is_found_again_in_its_file(text):
    assert secrets_in(text, code=False) == {"api_key": ["a.b*c9"]}


def test_a_directory_or_interpreter_that_is_gone_is_named(project):
    run = make_run(project, "train", "failed")
    [attempt] = run.read_manifest().attempts
    update(run, attempts=[replace(attempt, command=["/gone/python", "train.py"])])
    with pytest.raises(GuardError, match="/gone/python, is gone; name another with --python"):
        recorded_job(run, {}, Secrets())
    assert recorded_job(run, {"python": sys.executable}, Secrets()).command == ["train.py"]
    update(run, cwd="/gone")
    with pytest.raises(GuardError, match="ran in /gone, which is gone"):
        recorded_job(run, {}, Secrets())


@pytest.mark.parametrize(
    ("before", "now", "saved_in", "is_stored"),
    [
        ("t.py", "t.py", "out", True),
        ("t.py", "t.py", "own", False),
        ("t.py", "t.py --out {output_dir}", "out", False),
        ("t.py", "t.py --unheeded {output_dir}", "out", True),
        ("t.py --save out", "t.py --save out --out {output_dir}", "out", True),
        ("t.py --logs {output_dir}", "t.py --logs {output_dir}", "out", True),
        ("hf.py --output_dir out", "hf.py --output_dir out", "out", False),
        ("hf.py --output_dir out", "hf.py --output_dir out --output_dir new", "out", False),
        ("hf.py --output_dir out", "hf.py --output_dir out --output_dir ./out/", "out", True),
        ("yolo project={output_dir}", "yolo project={output_dir}", "own", True),
    ],
)
def test_checkpoints_are_stored_unless_output_surely_goes_elsewhere(
    project, before, now, saved_in, is_stored
):
    project.write("hf.py", HUGGING_FACE)
    project.write("t.py", 'parser.add_argument("--out")')
    run = make_run(project, command=before.split())
    add_checkpoint(run, (run.output_dir if saved_in == "own" else project.path / "out") / "c.pt")
    job = replace(job_of(project, now), checkpoint=project.path / "copy.pt")
    assert bool(plan_output(run, job).at_risk) == is_stored


def test_a_branch_of_a_branch_protects_the_first_run_too(project):
    first = make_run(project)
    add_checkpoint(first, project.path / "out/c.pt")
    second = make_run(project, parent=Parent(run_id=first.id, kind="branch"))
    add_checkpoint(second, second.output_dir / "c.pt")
    [risk] = plan_output(second, job_of(project, "train.py")).at_risk
    assert risk.run.id == first.id
