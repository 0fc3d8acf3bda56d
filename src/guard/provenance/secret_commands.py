"""Finds the secrets that programs take under no telling name, as in `curl -u` or `wandb login KEY`.

This runs before the child starts, so it uses no regular expressions.
"""

from collections.abc import Iterator
from typing import NamedTuple

from guard.provenance.secret_clues import looks_like_a_key
from guard.provenance.secret_names import is_reference

# By program, the options whose value is a password, or `user:password`.
_OPTIONS = {
    "curl": ("-u", "--user", "-U", "--proxy-user"),
    "sshpass": ("-p",),
    "redis-cli": ("-a",),
    "docker login": ("-p",),
    "podman login": ("-p",),
    "swanlab login": ("-k",),
    "wandb login": (),
}
PROGRAMS = tuple(name.split()[0] for name in _OPTIONS)


class SecretInWord(NamedTuple):
    word: int  # its position in the command
    start: int
    end: int
    key: str


def find(words: list[str], *, may_be_prose: bool = False) -> Iterator[SecretInWord]:
    """The secrets in a command line, which may run the program through others, such as `env`.

    With `may_be_prose`, the words could also be a sentence, such as "wandb login failed".
    """
    program = ""
    for index, (previous, word) in enumerate(zip(["", *words], words, strict=False)):
        named = f"{previous.rpartition('/')[2]} login" if word == "login" else word
        if "://" in word and (previous == "--notify" or word.startswith("--notify=")):
            url = word.removeprefix("--notify=")
            yield SecretInWord(index, len(word) - len(url), len(word), "notify")
        elif (name := named.rpartition("/")[2]) in _OPTIONS and "://" not in word:
            program = name
        elif program == "wandb login":
            is_plain = word.replace("-", "").replace("_", "").isalnum() and word[0] != "-"
            if is_plain and previous not in ("--host", "--base-url"):
                if not may_be_prose or len(word) >= 16 or looks_like_a_key(word):
                    yield SecretInWord(index, 0, len(word), "WANDB_API_KEY")
                program = ""
        elif program and (start := _value_start(program, previous, word)) is not None:
            start, end = _password_in(word, start) if program == "curl" else (start, len(word))
            if start < end and word[start] not in "{%" and not is_reference(word[start:end]):
                yield SecretInWord(index, start, end, f"{program.split()[0]}_password")
            if program != "curl":  # in `sshpass -p PASSWORD ssh -p 22`, the second is a port
                program = ""


def _value_start(program: str, previous: str, word: str) -> int | None:
    """Where in `word` the value of one of the program's secret options starts, if it has one."""
    for option in _OPTIONS[program]:
        is_short = len(option) == 2
        is_joined = is_short and previous[:1] == "-" and previous[1:].isalpha()  # as in -sSu
        if previous == option or (is_joined and previous[-1] == option[1]):
            return 0
        attached = option if is_short else f"{option}="
        if word.startswith(attached) and word != option:
            return len(attached)
    return None


def _password_in(word: str, start: int) -> tuple[int, int]:
    """The secret part of `user:password`. With no real password, the user's name is a token."""
    colon = word.find(":", start)
    if colon < 0:
        return start, start  # curl asks for the password
    if word[colon + 1 :] in ("", "x-oauth-basic"):
        return start, colon
    return colon + 1 + word.startswith(("'", '"'), colon + 1), len(word)
