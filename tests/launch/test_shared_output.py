import pytest

from guard.core.errors import UsageError
from guard.launch.shared_output import check_outputs, with_own_output
from guard.runs.settings import Settings
from guard.supervisor.job import Job

OPTIONS = """
parser.add_argument("--lr", default=0.1)
parser.add_argument("--out-dir", default="out")
"""


def apart(cwd, script, arguments="", **flags):
    (cwd / "train.py").write_text(OPTIONS + script)
    commands = (f"train.py --lr LR {arguments}".replace("LR", lr).split() for lr in "12")
    settings = Settings(flags, cwd)
    jobs = [with_own_output(Job(command=c, settings=settings, environment={})) for c in commands]
    return jobs[0].command[3:], check_outputs([job.command for job in jobs], cwd) is not None


@pytest.mark.parametrize(
    ("script", "arguments", "path"),
    [
        ("", "--out results", "results"),
        ("", "--output_dir=./a/ --log-dir {output_dir}", "a"),
        ("torch.save(state, './checkpoints/last.pt')", "", "./checkpoints/last.pt"),
        ("torch.save(state, os.path.join(args.out_dir, 'last.pt'))", "", "out/last.pt"),
        ("D = Path('d')\ntorch.save(state, D / f'{epoch}.pt')", "", "d/{epoch}.pt"),
        ("", "-o x --result-file rLR.json", "x"),
        ("if args.save_model:\n    torch.save(state, 'm.pt')", "--save-model", "m.pt"),
        ("torch.save(state, 'last.pt')", "--tag tLR", "last.pt"),
        ("ModelCheckpoint(dirpath='best')", "", "best"),
    ],
)
def test_runs_that_would_save_to_one_place_are_refused(cwd, script, arguments, path):
    with pytest.raises(UsageError) as refusal:
        apart(cwd, script, arguments)
    assert f"save to {path}" in str(refusal.value)


@pytest.mark.parametrize(
    ("script", "arguments", "is_in_doubt"),
    [
        ("torch.save(state, f'{args.out_dir}/last.pt')", "--out-dir {output_dir}", False),
        ("torch.save(state, f'{args.out_dir}/last.pt')", "--out-dir runs/LR", False),
        ("torch.save(state, guard.output_dir() / 'last.pt')", "", False),
        ("torch.save(state, f'{args.out_dir}/{args.lr}.pt')", "", True),
        ("to = 'out'\ntorch.save(state, to + '/last.pt')", "--to={output_dir}", False),
        ("", "--output out --experiment eLR", True),
        ("", "--name eLR", True),
        ("if args.save_model:\n    torch.save(state, 'm.pt')", "--root_dir data", True),
        ("os.chdir(folder)\ntorch.save(state, 'last.pt')", "", True),
        ("torch.load('pretrained.pt')", "--dropout 0.1 --out-features 10 --save-every 5", True),
    ],
)
def test_others_are_left_as_they_are(cwd, script, arguments, is_in_doubt):
    assert apart(cwd, script, arguments) == (arguments.replace("LR", "1").split(), is_in_doubt)


def test_each_is_sent_to_its_own_folder_where_guard_knows_how(cwd):
    given = {"output-args": "--to {output_dir}"}
    assert apart(cwd, "", **given) == (["--to", "{output_dir}"], False)
    hugging_face = "HfArgumentParser(A)\nargs.resume_from_checkpoint"
    assert apart(cwd, hugging_face) == (["--output_dir", "{output_dir}"], False)
