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
