"""Locates secrets in text of any format, whether or not it parses."""

import re
from collections.abc import Iterator

from guard.provenance.secret_names import (
    HINTS,
    is_group_of_secrets,
    is_reference,
    is_secret,
    is_secret_name,
    words,
)

Span = tuple[int, int, str]  # start, end, and the secret's name

_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9])(?:
      (?P<hf_token>hf_[A-Za-z0-9]{30,})
    | (?P<github_token>gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})
    | (?P<gitlab_token>glpat-[\w-]{20,})
    | (?P<wandb_api_key>wandb_v1_[\w-]{30,})
    | (?P<api_key>sk-(?:proj-|ant-|svcacct-)[\w-]{20,}|sk-[A-Za-z0-9]{20,}|AIza[\w-]{35})
    | (?P<aws_access_key_id>A[KS]IA[A-Z0-9]{16}\b)
    | (?P<slack_token>xox[abprs]-[\w-]{10,})
    | (?P<jwt>(?<![_-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)
    | Bearer\ (?P<bearer_token>[\w.~+/=-]{12,})
    | (?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<webhook>[\w/-]+)
    | -----BEGIN[A-Z\ ]*PRIVATE\ KEY[A-Z\ ]*-----\s*(?P<private_key>(?:[\w+/=\s\\:,]|-(?!-))+)
    )""",
    re.VERBOSE | re.ASCII,
)
_URL_USER = re.compile(r"(\w{0,8})://([^\s/:@\"']*)(?::([^\s/\"']*))?@")
_URL_SIGNATURE = re.compile(r"(?i)[?&]([\w-]{0,20}signature|sig|key)=([^\s&#\"']+)")
_HINT = re.compile("|".join(HINTS), re.IGNORECASE)
_NAME_HEAD = re.compile(r"[\w.-]*\Z")
_NAME_TAIL = re.compile(r"[\w-]{0,80}")
_ASSIGNED = re.compile(
    r"""(?:\\?["']\]?)?[ \t]*(?::[ \t]*(?:str|Optional\[str\]|str\ \|\ None)[ \t]*=|=(?!=)|:)[ \t]*
    (?:[&!][\w!]+[ \t]+)?  # a YAML anchor or tag""",
    re.VERBOSE,
)
_AFTER_OPTION = re.compile(
    r"""["'],[^()]{0,200}?default[ ]?=[ ]?(?=["'])  # add_argument("--token", default="...")
    | ["'],\s*(?=["'][^-])                          # ["--token", "..."]
    | ["']?[ \t]*\r?\n[ \t]*(?:-[ ])?(?=[^\s-])     # one argument a line
    | (?:[ \t]|\\\r?\n)+(?=[^\s-])""",
    re.VERBOSE,
)
_AFTER_VARIABLE = re.compile(r"""["'],[ ]?(?=["'])""")  # getenv("TOKEN", "...")
_QUOTED = re.compile(
    r"""[rb]?(?:"{3}(.*?)"{3}|'{3}(.*?)'{3}|"((?:[^"\\\n]|\\.)*)"|'((?:[^'\n]|'')*)'|\\"(.*?)\\")""",
    re.DOTALL,
)
_ITEM = re.compile(r"""(?:"([^"\n]*)"|'([^'\n]*)'|([^\s,:"'\[\]{}]++))([ \t]*[:=])?""")
_NESTED_LINE = re.compile(r"""[ \t]*(?:- +)?(["']?[\w.-]+["']?:(?:[ \t]+|$))?["']?(.*?)["']?$""")
_TO_LINE_END = re.compile(r"(?:(?![ \t]#)[^\r\n])*")
_TO_NEXT_ITEM = re.compile(r"[^,}\]\r\n]*")
_TO_NEXT_PARAMETER = re.compile(r"""[^\s&#"']*""")
_TO_SPACE = re.compile(r"""[^\s"']*""")
_SECTION = re.compile(r"^\[([\w.-]+)\].*((?:\n(?!\[).*)*)", re.MULTILINE)
_SETTING = re.compile(r"""^[ \t]*[\w."-]+[ \t]*=[ \t]*["']?(.*?)["']?\r?$""", re.MULTILINE)
_LINE = re.compile(r"[^\n]*\n([ \t]*)([^\r\n]*)")


def find(text: str, *, code: bool) -> Iterator[Span]:
    """The spans of secrets, which may overlap. In `code`, only string literals can be secrets."""
    for hint in _HINT.finditer(text):
        yield from _secrets_after_name(text, hint, code)
    for shape in _SHAPES.finditer(text):
        kind = str(shape.lastgroup)
        yield *shape.span(kind), kind
    if "://" in text:
        yield from _in_urls(text)
    for section in _SECTION.finditer(text):  # of TOML or INI
        if is_group_of_secrets(section[1]) and not code:
            settings = _SETTING.finditer(text, *section.span(2))
            yield from ((*s.span(1), section[1]) for s in settings if is_secret(section[1], s[1]))


def _in_urls(text: str) -> Iterator[Span]:
    for url in _URL_USER.finditer(text):
        scheme, user, password = url.groups()
        if password and not is_reference(password):
            yield *url.span(3), "url_password"
        # Hosts take a token in place of the user's name, alone or with a dummy password.
        alone = not password or password == "x-oauth-basic"
        if alone and user and scheme.startswith("http") and not is_reference(user):
            yield *url.span(2), "url_user"
    for parameter in _URL_SIGNATURE.finditer(text):
        if not is_reference(parameter[2]):
            yield *parameter.span(2), parameter[1]


def _secrets_after_name(text: str, hint: re.Match[str], code: bool) -> Iterator[Span]:
    """The secret values assigned to the name that contains `hint`."""
    name_end = _match_end(_NAME_TAIL, text, hint.end())
    if text[name_end : name_end + 1] not in ("=", ":", " ", "\t", "'", '"', "\\", "\r", "\n"):
        return
    head = _NAME_HEAD.search(text, max(0, hint.start() - 60), hint.start())
    name_start = head.start() if head else hint.start()
    name = text[name_start:name_end]
    if not is_secret_name(name) and words(name)[-1:] != ["key"]:
        return
    before = text[max(0, name_start - 200) : name_start].rpartition("\n")[2]
    separator = _ASSIGNED.match(text, name_end)
    if not separator and name.startswith("--"):
        separator = _AFTER_OPTION.match(text, name_end)
    if not separator and before[:-1].endswith(("getenv(", "environ.get(", "setdefault(")):
        separator = _AFTER_VARIABLE.match(text, name_end)
    if not separator:
        return
    key = name.lstrip("-")
    for start, end in _value_spans(text, separator, before, name, code):
        value = text[start:end]
        in_a_tokenizer = code and words(name)[-1] == "token" and len(value) < 8
        if is_secret(name, value) and not in_a_tokenizer:
            yield start, end, key


def _value_spans(
    text: str, separator: re.Match[str], before: str, name: str, code: bool
) -> Iterator[tuple[int, int]]:
    """Where the value after `separator` lies. `before` is the line's text before `name`."""
    start = separator.end()
    if quoted := _QUOTED.match(text, start):
        # In getpass("Password: "), the quote after the colon closes a string.
        if not (code and text[start + 1] in "),+ "):
            yield quoted.span(quoted.lastindex or 0)
    elif code:
        return
    elif text.startswith(("[", "{"), start):
        yield from _item_spans(text, start, name)
    elif before.endswith(("?", "&")):
        yield start, _match_end(_TO_NEXT_PARAMETER, text, start)
    elif before.rstrip("\"' ").endswith(("{", ",")) or separator[0].startswith('":'):
        yield _stripped(text, start, _match_end(_TO_NEXT_ITEM, text, start))
    elif separator[0] == "=" or name.startswith("--"):
        start += text.startswith(("'", '"'), start)  # a quote that is never closed
        yield start, _match_end(_TO_SPACE, text, start)
    else:
        yield from _block_spans(text, start, before, name)


def _item_spans(text: str, start: int, name: str) -> Iterator[tuple[int, int]]:
    """The values of a bracketed list or mapping."""
    is_list = text[start] == "["
    if is_group_of_secrets(name) or (is_list and words(name)[-1] != "token"):
        end = text.find("]" if is_list else "}", start, start + 10_000)
        for item in _ITEM.finditer(text, start, max(end, _match_end(_TO_NEXT_ITEM, text, start))):
            if not item[4]:
                yield item.span(item.lastindex or 0)


def _block_spans(text: str, start: int, before: str, name: str) -> Iterator[tuple[int, int]]:
    """A YAML-style value: the rest of its line, and the lines indented under it."""
    end = start if text.startswith("#", start) else _match_end(_TO_LINE_END, text, start)
    first = text[start:end].strip()
    is_alias = first.startswith("*") and f"&{first[1:]}" in text
    if first.rstrip("+-0123456789") not in ("|", ">") and not is_alias:
        yield _stripped(text, start + first.startswith(("'", '"')), end)
    while line := _LINE.match(text, end):
        end = line.end()
        if not line[2] or line[2].startswith("#"):
            continue
        listed = not first and line[2].startswith("- ")
        if len(line[1]) + listed <= len(before):
            return
        if nested := _NESTED_LINE.match(text, line.start(2), end):
            if not nested[1] or is_group_of_secrets(name):
                yield nested.span(2)
            elif first:
                yield line.span(2)


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    return start, start + len(text[start:end].rstrip())
