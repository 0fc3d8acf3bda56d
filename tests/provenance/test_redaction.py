import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.provenance.redaction import Redactor, redact_command, redact_text
from guard.provenance.secret_names import MARKER

HF_SHAPED = "hf_" + "aB3" * 12


@pytest.mark.parametrize(
    "name",
    [
        *("hub_token", "hub-token", "token", "hf_token", "use_auth_token", "push_to_hub_token"),
        *("password", "db.password", "db_pass", "wandb_api_key", "apiKey", "wandb-key"),
        *("AWS_SECRET_ACCESS_KEY", "client_secret", "HF_TOKEN2"),
        *("wandb.key", "logger.wandb.key", "wandb.api.key", "db.pwd"),
    ],
)
def test_a_secret_option_is_redacted_however_it_is_given(name):
    command, redactions = redact_command(
        ["t.py", f"--{name}", "abc", f"--{name}=a b", f"+{name}=c"]
    )
    assert command == ["t.py", f"--{name}", MARKER, f"--{name}={MARKER}", f"+{name}={MARKER}"]
    assert [(r.key, r.index) for r in redactions] == [(name, 2), (name, 3), (name, 4)]


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens 512 --tokenizer gpt2 --tokenizer_name=bert --num_tokens=3 --token_dim 64",
        "--pad_token PAD --eos_token=</s> --placeholder_token sks --mask_token_id 4",
        "--label_key label --sort-key=len --keyframes 3 --passes 2 --sigma 0.1 --author ada",
        "data.key=images sort.key=len --metric.key val_loss tls.client.key=certs/client.key",
        "wandb login --relogin",
        "wandb login $WANDB_API_KEY",
        "curl -u ada https://example.com",
        "python -u a:b.py --user ada:lab",
        "docker run -u 1000:1000 -p 80:80 image",
        "--use_auth_token --lr 3e-4 --token true --password_file pw --api_key ${oc.env:KEY}",
        "s3://bucket/a@b git@example.com:a/b.git ssh://git@example.com/a task-0123456789",
    ],
)
def test_what_only_looks_secret_is_kept(line):
    assert redact_command(line.split()) == (line.split(), [])


def test_several_secrets_in_one_argument_are_listed_in_order():
    line = "HF_TOKEN={} python t.py --api-key '{}' --db postgres://ada:{}@db/x --lr 1"
    command, redactions = redact_command(["bash", "-c", line.format("abc", "d e", "f@g")])
    assert command[2] == line.format(MARKER, MARKER, MARKER)
    assert [(r.key, r.index) for r in redactions] == [
        ("HF_TOKEN", 2),
        ("api-key", 2),
        ("url_password", 2),
    ]


def test_a_secret_from_the_environment_is_known_under_any_name(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "s3cr3t-value")
    command, (redaction,) = redact_command(["t.py", "--login", "s3cr3t-value"])
    assert (command[2], redaction.key) == (MARKER, "MY_SERVICE_TOKEN")


def test_a_quoted_line_loses_the_secrets_of_the_command_that_printed_it():
    line = "ValueError: s3cr3t-value was refused"
    assert redact_text(line, ["t.py", "--token", "s3cr3t-value"]) == line.replace(
        "s3cr3t-value", MARKER
    )
    assert redact_text(f"401 for {HF_SHAPED}.") == f"401 for {MARKER}."


@pytest.mark.parametrize(
    "text",
    [
        "password: §  # mine\nlr: 1\n",
        "password: '§'\r\nlr: 1\r\n",
        'a:\n  "api_key": "§",\n  "lr": 1\n',
        '{"password":§,"lr":1}',
        "db: {user: ada, password: §, port: 1}",
        "password: |\n  §\n\n  §\nlr: 1\n",
        "password:\n  §\nlr: 1\n",
        "- password: §\n  lr: 1\n",
        "password: &pw §\nagain: *pw\n",
        "api_keys:\n- §\n- §\nlr: 1\n",
        'api_keys = ["§", "§"]\nlr = 1\n',
        "secrets:\n  wandb: §\nlr: 1\n",
        '[secrets]\nwandb = "§"\n[optim]\nlr = 1\n',
        'password = """\n§\n§\n"""\nlr = 1',
        'password: "§\nlr: 1\n',
        "export WANDB_API_KEY=§\n",
        "python t.py --hub_token \\\n  § --lr 1\n",
        "--hub_token\n§\n--lr\n1\n",
        '["--hub_token", "§", "--lr", "1"]',
        '"{\\"password\\": \\"§\\"}"',
        "https://§@example.com/a.git",
        "https://example.com/a?x=1&token=§&X-Amz-Signature=§&y=2",
        "Authorization: §\n",
        "wandb:\n  project: a\n\n  key: §\nsort:\n  key: len\nkey: x\n",
        '{"wandb": {"id": 1, "key": "§"}, "sort": {"key": "len"}}',
        '[wandb]\nkey = "§"\n[sort]\nkey = "len"\n',
        'lr = 1\r[wandb]\rkey = "§"\r',
        "curl -sS \\\n  -u ada:§ https://example.com; ls -u a:b\n",
        "A=$(curl --user 'ada:§' x) B=`curl -uada:§`",
        'curl -u "$USER:§" x && curl -u "$USER:$PASSWORD" x && curl -u ada:"§" x',
        "wandb login § # note1234\nprint wandb login failed\necho § | docker login -u ada",
        "it's curl -u 'ada:§'",
        "sshpass -p § ssh -p 22 host",
        "setenv HF_TOKEN §\nENV WANDB_API_KEY §\naws configure set aws_secret_access_key §\n",
        "machine example.com login ada password §\n",
        "-----BEGIN RSA PRIVATE KEY-----\n§\n§\n-----END RSA PRIVATE KEY-----\n",
    ],
)
def test_a_secret_in_text_is_replaced_and_nothing_else(text):
    redacted, keys = Redactor().text(text.replace("§", "hunter2"))
    assert (redacted, len(keys)) == (text.replace("§", MARKER), text.count("§"))


@pytest.mark.parametrize(
    "code",
    [
        'HF_TOKEN = "§"',
        'token: str = "§"',
        'os.environ["WANDB_API_KEY"] = "§"',
        'os.getenv("HF_TOKEN", "§")',
        'parser.add_argument("--hub_token", type=str, default="§")',
        'wandb.login(key="§")',
        'wandb.login("§")\nget(url, auth=("ada", "§"))',
        'os.system("wandb login §"), print("done")',
        'run(["wandb", "login", "--relogin", "§"], check=True)',
        'run(["curl",\n  "-u",\n  "ada:§",\n  url])',
        'os.system("export HF_TOKEN=§; python t.py --hub_token § wandb.key=§")',
        "# WANDB_API_KEY=§\n# Run wandb login beforehand, or pass --token instead.",
        'run(["wandb", "login", key_v2_of_lab]), system(f"curl -u {user}:{password} x")',
        'connect(password=args.password, api_key=key, token=f"{token}")',
        'token = tokens[i]\nif token == "something": token = "the"\npad_token = "padding-token"',
        'password = getpass("Password: "), print("done")',
        'parser.add_argument("--token", help="a token")\nf("--password", "-p")',
    ],
)
def test_in_code_only_literals_are_secrets(code):
    redacted, _ = Redactor().text(code.replace("§", "0123abcd" * 5), code=True)
    assert redacted == code.replace("§", MARKER)


PIECES = [
    *["password", "token", "key", "secrets", "abc123", "--", "://", "-", "=", ":"],
    *"\n\"'[]{},#|@\\",
    "\r\n",
]


@given(st.lists(st.sampled_from([*PIECES, " ", "  "]), max_size=30).map("".join), st.booleans())
def test_redaction_keeps_the_lines_and_gives_each_marker_a_key(text, code):
    redacted, keys = Redactor().text(text, code=code)
    assert redacted.count("\n") == text.count("\n")
    assert redacted.count(MARKER) == len(keys)


@pytest.mark.parametrize(
    "line",
    [
        "wandb login §",
        "python -m wandb login --relogin --host https://example.com §",
        "/usr/bin/curl -fsSu ada:§ https://example.com/curl",
        "env A=1 curl --user=ada:§ --proxy-user bob:§",
        "curl -u §: https://example.com",
        "docker login -u ada -p §",
        't.py wandb={key:§,id:1} --comet {"key":"§"} sort={key:len}',
    ],
)
def test_a_program_that_takes_a_secret_with_no_name_is_known(line):
    typed, expected = line.replace("§", "made-up-9"), line.replace("§", MARKER)
    command, redactions = redact_command(typed.split())
    assert (command, len(redactions)) == (expected.split(), line.count("§"))
    assert redact_command(["sh", "-c", f"{typed} && ls"])[0][2] == f"{expected} && ls"


def cell(*source, kind="code", **output):
    return {"cell_type": kind, "outputs": [output], "source": source}


@pytest.mark.parametrize(
    "cell",
    [
        cell("%env WANDB_API_KEY=§\n", "x = 1", text=["env: WANDB_API_KEY=§\n"]),
        cell("%env HF_TOKEN §"),
        cell("x = 1\n", "!wandb login §"),
        cell('!curl -u "ada:§" https://example.com\n'),
        cell('os.environ["WANDB_API_KEY"] = "§"\n', "token = tokens[0]"),
        cell("wandb.login(\n", "    key='§',\n", ")"),
        cell('password = """\n', "§\n", '"""'),
        cell("%%bash\n", "export DB_PASSWORD=§\n"),
        cell("%%writefile c.yaml\n", "wandb:\n", "\tkey: §\n", "lr: 1"),
        cell("Log in with password: §", kind="markdown"),
        cell(data={"text/plain": "{'é': 1,\n 'HF_TOKEN': '§'}"}),
        cell(traceback=['\x1b[32m--> 1\x1b[39m f(api_key\x1b[33m=\x1b[39m\x1b[33m"§"\x1b[39m)']),
        {"metadata": {"api_key": "§"}},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_notebook_loses_its_secrets_and_nothing_else(cell, indent):
    notebook = json.dumps({"cells": [cell]}, indent=indent).replace("\\u00a7", "§")
    redacted, _ = Redactor().text(notebook.replace("§", "MadeUpWord"), code=True)
    assert redacted == notebook.replace("§", MARKER)


def test_a_known_secret_is_found_as_an_error_message_spells_it(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "made\\up/pass 1\n")
    monkeypatch.setenv("DATABASE_URL", "postgres://ada:made-up-2@db/x")
    monkeypatch.setenv("GROQ_KEY", "made_up_0123456789_abcdef")
    printed = r"'made\\up/pass 1\n' ?p=made%5Cup%2Fpass%201 made-up-2 made_up_0123456789_abcdef"
    assert redact_text(printed) == rf"'{MARKER}\n' ?p={MARKER} {MARKER} {MARKER}"


@pytest.mark.parametrize("piece", ["token_key=", "password:#", "secrets=[", "# password:\n"])
def test_text_that_would_be_read_over_and_over_is_redacted_to_its_end(piece):
    redacted, _ = Redactor().text(piece * 1000 + " \nlr: 1")
    assert redacted.endswith(f"\n{MARKER}")
