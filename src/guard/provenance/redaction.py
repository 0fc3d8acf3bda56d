"""Redacts secrets from everything that guard records.

Each secret becomes MARKER and nothing else changes, not even the number of lines. The nth marker in
an argument or a file belongs to the nth Redaction with that `index` or `path`.
"""

import os

from guard.provenance import secret_commands
from guard.provenance.secret_names import MARKER, has_hint, is_secret
from guard.runs.records import Redaction

# A cheap prefilter: each token that secret_spans recognises by its shape contains one of these.
_SHAPE_HINTS = (
    *("hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "wandb_v1_"),
    *("AIza", "AKIA", "ASIA", "xox", "eyJ", "Bearer ", "hooks", "-----BEGIN", "login"),
    "notify",
    *secret_commands.PROGRAMS,
)
_MAX_KNOWN = 500  # each is looked for in every text. Later ones are redacted only where named
_CODE_SUFFIXES = (
    *(".py", ".pyi", ".pyx", ".ipynb", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh"),
    *(".rs", ".go", ".jl", ".lua", ".r", ".js", ".ts", ".java"),
)


class Redactor:
    """Finds secrets by name or shape, and remembers each value to redact it elsewhere too."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        for name, value in os.environ.items():
            if is_secret(name, value):
                self.remember(name, value)
            elif "://" in value and "@" in value:
                self.text(value)

    @property
    def known_values(self) -> list[str]:
        return list(self._known)

    def remember(self, key: str, value: str) -> None:
        """Redact the value from now on, also as Python, JSON or a URL would spell it."""
        bare = value.strip()
        # A password such as "1234" or "postgres" also occurs in harmless text.
        is_short = len(bare) < (16 if bare.isalpha() or bare.isdigit() else 8)
        if not (is_short or bare == MARKER or len(self._known) >= _MAX_KNOWN):
            import json
            from urllib.parse import quote

            in_url = quote(bare, safe="", errors="replace")
            for form in (bare, repr(bare)[1:-1], json.dumps(bare)[1:-1], in_url):
                self._known.setdefault(form, key)

    def text(self, text: str, *, code: bool = False) -> tuple[str, list[str]]:
        """`text` redacted, and the key (the secret's name) of each marker in it."""
        return _masked(text, self._spans(text, code))

    def secrets(self, text: str, *, code: bool) -> list[tuple[str, str]]:
        """The key and the value for each marker that `text` would get."""
        return [(key, text[start:end]) for start, end, key in self._spans(text, code)]

    def _spans(self, text: str, code: bool) -> list[tuple[int, int, str]]:
        spans = []
        if _worth_scanning(text):
            # Imported late: compiling its patterns takes milliseconds, and most starts need none.
            from guard.provenance import secret_spans

            spans = list(secret_spans.find(text, code=code))
        for start, end, key in spans:
            if key != "url_user":  # which may be just a name
                self.remember(key, text[start:end])
        for value, key in self._known.items():
            start = text.find(value)
            while start >= 0:
                spans.append((start, start + len(value), key))
                start = text.find(value, start + len(value))
        return _one_for_each_line(text, spans)

    def value(self, name: str, value: str) -> tuple[str, list[str]]:
        """Like `text`, for the value of the setting `name`, which may be secret as a whole."""
        if is_secret(name, value):
            self.remember(name, value)
            return MARKER, [name]
        return self.text(value)

    def command(self, argv: list[str]) -> tuple[list[str], list[Redaction]]:
        """The command line redacted, and a record of each marker in it."""
        pairs = list(zip(["", *argv], argv, strict=False))
        unnamed = list(secret_commands.find(argv))
        for index, start, end, key in unnamed:
            self.remember(key, argv[index][start:end])
        for previous, argument in pairs:
            self._argument(previous, argument)  # a first pass: a secret may also appear earlier
        results = [self._argument(previous, argument) for previous, argument in pairs]
        for index, start, end, key in unnamed:
            results[index] = _masked(argv[index], [(start, end, key)])
        return [argument for argument, _ in results], [
            Redaction(source="command", key=key, index=index)
            for index, (_, keys) in enumerate(results)
            for key in keys
        ]

    def _argument(self, previous: str, argument: str) -> tuple[str, list[str]]:
        is_option = argument.startswith("--") or (argument.startswith("-") and len(argument) == 2)
        # `--token VALUE`, or `HUB.TOKEN VALUE` as yacs takes it.
        named = previous.startswith("-") or ("." in previous and previous.isupper())
        if named and _is_name(previous) and not is_option and is_secret(previous, argument):
            return self.value(previous.lstrip("-"), argument)
        name, equals, value = argument.partition("=")
        starts_a_shell_line = previous in ("-c", "-lc", "-ec") and name.isupper() and " " in value
        if equals and _is_name(name) and value.startswith("{") and not is_secret(name, value):
            return self.text(argument)  # with its name: `wandb={key: …}`
        if argument.startswith("{") and previous.startswith("-") and _is_name(previous):
            text, keys = self.text(f"{previous} {argument}")
            return text.partition(" ")[2], keys
        if equals and _is_name(name) and not starts_a_shell_line:
            value, keys = self.value(name.lstrip("-+"), value)
            return f"{name}={value}", keys
        return self.text(argument)


def redact_command(argv: list[str]) -> tuple[list[str], list[Redaction]]:
    return Redactor().command(argv)


def redact_text(text: str, command: list[str] | None = None) -> str:
    """Redact output so that it can be quoted in a record.

    Pass the unredacted `command` that printed it, so that its secrets are also redacted where the
    output does not name them.
    """
    redactor = Redactor()
    redactor.command(command or [])
    return redactor.text(text)[0]


def is_code(path: str) -> bool:
    """Whether the file is in a programming language, in which strings are always quoted."""
    return path.lower().endswith(_CODE_SUFFIXES)


def _is_name(text: str) -> bool:
    return len(text) > 0 and all(letter.isalnum() or letter in "_-.+" for letter in text)


def _worth_scanning(text: str) -> bool:
    named = has_hint(text) and any(separator in text for separator in "=: \n")
    in_url = "://" in text and "@" in text
    # "sk-" counts only at the start of a word, since it also occurs in task-1 and mask-rcnn.
    prefixed = any(not before[-1:].isalnum() for before in text.split("sk-")[:-1])
    return named or in_url or prefixed or any(hint in text for hint in _SHAPE_HINTS)


def _one_for_each_line(text: str, spans: list[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """The spans in order, merged where they overlap, and cut at line ends and the space there."""
    merged: list[tuple[int, int, str]] = []
    for start, end, key in sorted(spans, key=lambda span: span[0]):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]), merged[-1][2])
        else:
            merged.append((start, end, key))
    cut = []
    for start, end, key in merged:
        for line in text[start:end].split("\n"):
            if line.strip():
                cut.append(
                    (start + len(line) - len(line.lstrip()), start + len(line.rstrip()), key)
                )
            start += len(line) + 1
    return cut


def _masked(text: str, spans: list[tuple[int, int, str]]) -> tuple[str, list[str]]:
    pieces, done = [], 0
    for start, end, _ in spans:
        pieces += [text[done:start], MARKER]
        done = end
    return "".join(pieces) + text[done:], [key for *_, key in spans]
