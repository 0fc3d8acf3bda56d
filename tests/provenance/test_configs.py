import hashlib
import shlex

import pytest

from guard.provenance.secret_names import MARKER

from support.provenance import files_holding, gathered, write

CLEAN = {
    "c.yaml": "lr: 3e-4\nname: é\noptim:\n  betas: [0.9, 0.95]\n",
    "c.json": '{"lr": 3e-4, "name": "é",\n"optim": {"betas": [0.9, 0.95]}}\n',
    "c.toml": 'lr = 3e-4\nname = "é"\n[optim]\nbetas = [0.9, 0.95]\n',
}


def configured(folder, line, **options):
    return gathered(folder, *shlex.split(line), until="config", **options)


@pytest.mark.parametrize(
    ("line", "config"),
    [
        (
            "t.py --lr 3e-4 --wd=.1 -b 32 steps=10_000",
            {"lr": 3e-4, "wd": 0.1, "b": 32, "steps": 10000},
        ),
        ("t.py --batch-size 8 data/ --amp --shift -1", {"batch_size": 8, "amp": True, "shift": -1}),
        (
            "t.py --ids 1 2 x=[1e-3,a] +y=null z=False",
            {"ids": [1, 2], "x": [1e-3, "a"], "y": None, "z": False},
        ),
        (
            "t.py --id 007 --sha 12e4567 --out {output_dir}",
            {"id": "007", "sha": "12e4567", "out": "{output_dir}"},
        ),
        (
            "t.py --resume epoch=3.ckpt --opts a.b=1 a.c=2",
            {"resume": "epoch=3.ckpt", "opts": True, "a": {"b": 1, "c": 2}},
        ),
        ("t.py --model Net --model.depth 2", {"model": "Net", "model.depth": 2}),
        ("torchrun --nproc_per_node 2 --standalone t.py --lr 1", {"lr": 1}),
        ("torchrun --nnodes=1 -m pkg.train --lr 1", {"lr": 1}),
        ("python -u -W ignore -m torch.distributed.run --nnodes 1 t.py lr=1", {"lr": 1}),
        ("env A=1 uv run --python 3.12 yolo train lr=1", {"lr": 1}),
        ("bash -c 'python t.py --lr 1 > log'", {"lr": 1}),
        ("bash train.sh --lr 1", {"lr": 1}),
    ],
)
def test_the_scripts_own_arguments_become_its_config(tmp_path, line, config):
    assert configured(tmp_path, line).config == config


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    data = CLEAN[name].replace("\n", "\r\n").encode(encoding)
    write(tmp_path, {name: data})
    found = configured(tmp_path, "t.py", configs=[name])
    assert found.config == {"lr": 0.0003, "name": "é", "optim": {"betas": [0.9, 0.95]}}
    assert found.inputs[0].sha256 == hashlib.sha256(data).hexdigest()
    assert found.run.resolve(found.inputs[0].copy).read_bytes() == data


def test_arguments_lie_over_later_files_and_those_over_earlier_ones(tmp_path):
    files = {"a/c.yaml": "o: {x: 1, y: 1, z: 1}\nbatch-size: 1", "b/c.yaml": "o: {y: 2, z: 2}"}
    write(tmp_path, files | {"launch.yaml": "num_processes: 2"})
    line = "accelerate launch --config_file launch.yaml t.py a/c.yaml b/c.yaml o.z=3 --batch_size 3"
    found = configured(tmp_path, line)
    assert found.config == {"o": {"x": 1, "y": 2, "z": 3}, "batch-size": 3}
    copies = [found.run.resolve(entry.copy).read_text() for entry in found.inputs]
    assert copies == ["num_processes: 2", *files.values()]


def test_a_config_is_recorded_as_it_was_before_the_start(tmp_path):
    write(tmp_path, {"c.yaml": "lr: 1"})
    found = configured(tmp_path, "t.py c.yaml", meanwhile=(tmp_path / "c.yaml").unlink)
    assert found.config == {"lr": 1}


def test_yaml_tags_are_data_and_never_run(tmp_path):
    text = (
        "a: !!python/object/apply:os.mkdir [made]\nb: !ref <a>\nday: 2026-01-02\n1: !new:N {c: 1}"
    )
    write(tmp_path, {"c.yaml": text})
    config = configured(tmp_path, "t.py c.yaml").config
    assert config == {"a": ["made"], "b": "<a>", "day": "2026-01-02", "1": {"c": 1}}


@pytest.mark.parametrize(
    ("line", "seed"),
    [("t.py", None), ("t.py c.yaml", 7), ("t.py c.yaml --random-seed 0", 0), ("t.py --seed", None)],
)
def test_the_seed_comes_from_the_arguments_before_the_files(tmp_path, line, seed):
    write(tmp_path, {"c.yaml": "data: {split: {seed: 1}}\ntrain: {seed: 7}"})
    assert configured(tmp_path, line).seed == seed


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("c.yaml", "a:\n\tb: 1\npassword: hunter2\n", "line 2"),
        ("c.yaml", "password: *hunter2\n", "line 1"),
        ("c.yaml", "password: !!int hunter2\n", "does not fit"),
        ("c.json", '{"password": "hunter2",}', "line 1"),
        ("c.toml", "password = hunter2\n", "line 1"),
        ("c.yaml", ALIASES, "more than 20,000 values"),
        ("c.yaml", "a: &a [*a]", "nested too deeply"),
        ("c.json", "[" * 5000, "nested too deeply"),
        ("c.yaml", "[" * 5000, "nested too deeply"),
        ("c.yaml", MERGES, "more than 20,000 values"),
        ("c.yaml", f"a: &a {'x' * 9999}\nb: [{'*a,' * 300}]", "aliases stand for over"),
        ("c.toml", "a." * 200_000 + "a = 1", "more than 32 parts"),
        ("c.toml", "[" + '"a" . ' * 32 + "a]", "more than 32 parts"),
    ],
    ids=range(13),
)
def test_a_config_that_cannot_be_parsed_is_still_copied_and_hashed(tmp_path, name, text, problem):
    write(tmp_path, {name: text})
    found = configured(tmp_path, f"t.py {name} --lr 1")
    (entry,) = found.inputs
    assert (found.config, entry.sha256) == ({"lr": 1}, hashlib.sha256(text.encode()).hexdigest())
    assert problem in entry.problem and problem in found.troubles[0]
    assert found.run.resolve(entry.copy).read_text().count("\n") == text.count("\n")
    assert files_holding("hunter2", found.run.path) == []


def test_a_huge_config_is_hashed_but_not_copied(tmp_path):
    data = b" " * (2**20 + 1)
    write(tmp_path, {"c.json": data})
    (entry,) = configured(tmp_path, "t.py c.json").inputs
    assert (entry.sha256, entry.copy) == (hashlib.sha256(data).hexdigest(), None)
    assert "too large" in entry.problem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_configs_secrets_are_redacted_and_can_be_located(tmp_path, encoding):
    text = "also: s3cr3t-value\nwandb:\n  api_key: s3cr3t-value\ndb_password: 4321\nmax_tokens: 5\n"
    write(tmp_path, {"c.yaml": text.encode(encoding)})
    found = configured(tmp_path, "t.py c.yaml")
    assert found.config == {
        "also": MARKER,
        "wandb": {"api_key": MARKER},
        "db_password": MARKER,
        "max_tokens": 5,
    }
    copy = found.run.resolve(found.inputs[0].copy).read_text()
    assert copy == text.replace("s3cr3t-value", MARKER).replace("4321", MARKER)
    assert [r.key for r in found.redactions if r.path == str(tmp_path / "c.yaml")] == [
        "api_key",
        "api_key",
        "db_password",
    ]


def test_dots_and_digits_that_would_be_slow_to_parse_stay_text(tmp_path):
    dots, sixties = "a." * 2000 + "a", "1:" * 2000 + "1"
    toml = f"# {dots}\nt = '''\n{dots}'''\nu = \"\\\"{dots}\"\nv = [{'0.5, ' * 40}]"
    write(tmp_path, {"c.yaml": f"n: {sixties}", "c.toml": toml})
    config = configured(tmp_path, f"t.py c.yaml c.toml {dots}=1").config
    assert config == {"n": sixties, "t": dots, "u": f'"{dots}', "v": [0.5] * 40, dots: 1}


def test_a_configs_secret_adds_no_redaction_that_the_recorded_command_lacks(tmp_path):
    write(tmp_path, {"c.yaml": "password: my-project-1\n"})
    found = configured(tmp_path, "t.py c.yaml --name my-project-1")
    assert [redaction.source for redaction in found.redactions] == ["config"]
