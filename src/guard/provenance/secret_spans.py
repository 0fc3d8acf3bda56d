"""Locates secrets in text of any format, whether or not it parses."""

import re
from collections.abc import Iterator
from functools import lru_cache

from guard.provenance import notebook_text, secret_commands
from guard.provenance.secret_clues import is_vague, looks_like_a_key
from guard.provenance.secret_names import (
    HINTS,
    is_group_of_secrets,
    is_reference,
    is_secret,
    is_secret_name,
    words,
)

Span = tuple[int, int, str]  # start, end, and the secret's name

# Values can overlap, as in `token=token=token=…`, and reading each would take quadratic time. Once
# they add up to this many times the text, all the rest of it is taken for a secret.
_MAX_PASSES = 8
_FREE_CHARACTERS = 100_000  # so that a short text is never affected
_MAX_NAME_HEAD = 60
_MAX_BEFORE = 200  # of a name's line
_MAX_SECTION = 1000  # how far back the mapping that holds a name is looked for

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
    | (?:login|HTTPBasicAuth|auth\ ?=\ ?)\((?:["'][^"'\n]*["'],\ ?)?["'](?P<login>[^"'\n]{6,})["']\)
    | echo\ ["']?(?P<piped_login>[^\s"'$|]++)["']?\ *+\|\ *+\w+\ login\b
    | -----BEGIN[A-Z\ ]{1,20}PRIVATE\ KEY[A-Z\ ]{0,20}-----
      \s*(?P<private_key>(?:[\w+/=\s\\:,]|-(?!-))+)
    )""",
    re.VERBOSE | re.ASCII,
)
_URL_USER = re.compile(r"(\w{0,8})://([^\s/:@\"']*)(?::([^\s/\"']*))?@")
_URL_SIGNATURE = re.compile(r"(?i)[?&]([\w-]{0,20}signature|sig|key)=([^\s&#\"']+)")
# guard's own setting, as an option or in TOML, where it may be a list with comments.
_NOTIFY = re.compile(
    r"""notify["']?(?:[ ]*=[ ]*\[(?:"[^"\n]*"|'[^'\n]*'|[^\]"']){0,2000}+|[=, \t]+\S+)"""
)
_ANY_URL = re.compile(r"""\w{1,20}://[^\s"']+""")
_HINT = re.compile("|".join(HINTS), re.IGNORECASE)
_NAME = re.compile(r"[\w.-]*")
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
_SETS_A_VARIABLE = ("env ", "ENV ", "set ", "set -x ", "set -gx ")  # as in `%env NAME value`
_SPACES = re.compile(r" +")
_APOSTROPHE = re.compile(r"(?<=\w\w)'(?=[a-z]{1,2} )")
_ANCHOR = re.compile(r"&([^\s,\]}]+)")
_COMMAND = re.compile(
    rf"""(?<![\w.-])({"|".join(secret_commands.PROGRAMS)})(?:(?P<listed>["'],)|(?=[ \t]))"""
)
_BEFORE_A_COMMAND = ("!", ";", "&", "|", "/", "-m", "RUN", 'system("', "system('")
_SHELL_LINE = re.compile(r"(?:\\\r?\n|[^\n])*")
_SHELL_WORD = re.compile(r"""(?:\\?"[^"\n]*"|'[^'\n]*'|[^\s"'`\\;|&])+|(?P<end>[;|&`]|\\n)""")
_LISTED_WORD = re.compile(r""""[^"\n]*"|'[^'\n]*'|(?P<end>[\])])""")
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
_TO_END_OF_WORD = re.compile(r"""[^\s"'\\,;(){}\[\]]*+(?![({\[])""")
_SECTION = re.compile(r"^\[([\w.-]+)\].*((?:\n(?!\[).*)*)", re.MULTILINE)
_SETTING = re.compile(r"""^[ \t]*[\w."-]+[ \t]*=[ \t]*["']?(.*?)["']?\r?$""", re.MULTILINE)
_LONE_RETURN = re.compile(r"\r(?!\n)")
_LINE = re.compile(r"[^\n]*\n([ \t]*)([^\r\n]*)")


def find(text: str, *, code: bool) -> Iterator[Span]:
    """The spans of secrets, which may overlap. In `code`, only string literals can be secrets."""
    text = _LONE_RETURN.sub("\n", text)  # it ends a line too, and every offset stays
    yield from _in_plain_text(text, code)
    if code and notebook_text.is_notebook(text):
        for passage in notebook_text.passages(text):
            for start, end, key in _in_plain_text(passage.text, passage.is_code):
                yield from ((*place, key) for place in passage.places(start, end))


def _in_plain_text(text: str, code: bool) -> Iterator[Span]:
    yield from _after_names(text, code)
    yield from _in_commands(text)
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
    for setting in _NOTIFY.finditer(text):
        yield from ((*url.span(), "notify") for url in _ANY_URL.finditer(text, *setting.span()))
    for parameter in _URL_SIGNATURE.finditer(text):
        if not is_reference(parameter[2]):
            yield *parameter.span(2), parameter[1]


def _in_commands(text: str) -> Iterator[Span]:
    """The secrets of commands that are written as shell lines, or as lists of strings."""
    commands = list(_COMMAND.finditer(text))
    limits = [*(command.start() for command in commands[1:]), len(text)]
    for command, limit in zip(commands, limits, strict=False):
        places = [command.span(1), *_word_places(text, command, limit)]
        before = _line_before(text, command.start()).rstrip()
        is_command = command["listed"] or not before or before.endswith(_BEFORE_A_COMMAND)
        found = secret_commands.find([text[a:b] for a, b in places], may_be_prose=not is_command)
        for word, start, end, key in found:
            yield places[word][0] + start, places[word][0] + end, key


def _word_places(text: str, command: re.Match[str], limit: int) -> Iterator[tuple[int, int]]:
    """Where each of the command's arguments lies, without the quotes at its ends."""
    if not command["listed"]:
        line = _SHELL_LINE.match(text, command.end(), limit)
        limit = line.end() if line else limit
        if quote := _open_quote(_line_before(text, command.start())):
            closing = re.compile(rf"(?<!\\){quote}").search(text, command.end(), limit)
            limit = closing.start() if closing else limit
    pattern = _LISTED_WORD if command["listed"] else _SHELL_WORD
    for word in pattern.finditer(text, command.end(), limit):
        if word["end"] or word[0].startswith("#"):
            return
        start = word.end() - len(word[0].lstrip("\\\"'"))
        yield start, max(start, word.start() + len(word[0].rstrip("\\\"'")))


def _line_before(text: str, position: int) -> str:
    return text[max(0, position - _MAX_BEFORE) : position].rpartition("\n")[2]


def _open_quote(before: str) -> str:
    """The quote of the string that is open at the end of this text, if one is."""
    before = _APOSTROPHE.sub("", before)
    return next((q for q in "\"'" if (before.count(q) - before.count(f"\\{q}")) % 2), "")


def _after_names(text: str, code: bool) -> Iterator[Span]:
    """The values that are given to secret names."""
    name_end, allowed = 0, _MAX_PASSES * len(text) + _FREE_CHARACTERS
    while hint := _HINT.search(text, name_end):
        name_end = _match_end(_NAME_TAIL, text, hint.end())
        if not text.startswith(("=", ":", " ", "\t", "'", '"', "\\", "\r", "\n"), name_end):
            continue
        head = text[max(0, hint.start() - _MAX_NAME_HEAD) : hint.start()]
        name_start = hint.start() - _match_end(_NAME, head[::-1], 0)
        name, before = text[name_start:name_end], _line_before(text, name_start)
        if not (separator := _separator(text, name_end, name, before)):
            continue
        if is_vague(name):
            name = f"{_section_of(text, name_start, before)}.{name}".lstrip(".")
        if not is_secret_name(name) and words(name)[-1:] != ["key"]:
            continue
        is_code = code and not before.lstrip().startswith(("!", "%"))  # IPython's shell lines
        end = name_end
        for start, end in _value_spans(text, separator, before, name, is_code):
            value = text[start:end]
            in_a_tokenizer = is_code and len(value) < 8 and words(name)[-1] == "token"
            if is_secret(name, value) and not in_a_tokenizer:
                yield start, end, name.lstrip("-")
        allowed -= end - name_end
        if allowed < 0:
            yield separator.end(), len(text), name.lstrip("-")
            return


def _separator(text: str, name_end: int, name: str, before: str) -> re.Match[str] | None:
    """What lies between a name and its value, if it is given one."""
    if separator := _ASSIGNED.match(text, name_end):
        return separator
    if name.startswith("--"):
        return _AFTER_OPTION.match(text, name_end)
    if before[:-1].endswith(("getenv(", "environ.get(", "setdefault(", "putenv(")):
        return _AFTER_VARIABLE.match(text, name_end)
    in_netrc = name == "password" and before.split()[-2:-1] == ["login"]
    is_variable = "_" in name and before.endswith(_SETS_A_VARIABLE)
    return _SPACES.match(text, name_end) if in_netrc or is_variable else None


def _section_of(text: str, name_start: int, before: str) -> str:
    """The name of the mapping, table or call that a name is in: `wandb` for its `key`."""
    earlier = text[max(0, name_start - _MAX_SECTION) : name_start]
    if "login(" in earlier.rpartition(")")[2]:
        return "api"
    if before.strip(" \t-\"'"):  # it is on one line with other things
        opening = earlier.rpartition("}")[2].rpartition("{")[0]
    elif indent := len(before) - len(before.lstrip()):
        lines = reversed(earlier.split("\n")[:-1])
        opening = next((line for line in lines if line[:indent].strip()[:1] not in ("", "#")), "")
    else:
        opening = f"\n{earlier}".rpartition("\n[")[2].partition("]")[0] if "]" in earlier else ""
    return "".join(words(opening.partition(" #")[0][-_MAX_NAME_HEAD:])[-1:])


def _value_spans(
    text: str, separator: re.Match[str], before: str, name: str, code: bool
) -> Iterator[tuple[int, int]]:
    """Where the value after `separator` lies. `before` is the line's text before `name`.

    The last span ends where the reading did, and is empty if need be.
    """
    start = separator.end()
    if quoted := _QUOTED.match(text, start):
        # In getpass("Password: "), the quote after the colon closes a string.
        if not (code and text[start + 1] in "),+ "):
            yield quoted.span(quoted.lastindex or 0)
    elif code:  # unquoted, it is an expression, unless all this is in a string or a comment
        if _open_quote(before) or "#" in before:
            word = _TO_END_OF_WORD.match(text, start)
            end = word.end() if word else _match_end(_TO_SPACE, text, start)
            yield (start if word and looks_like_a_key(word[0]) else end), end
    elif text.startswith(("[", "{"), start):
        yield from _item_spans(text, start, name)
    elif before.endswith(("?", "&")):
        yield start, _match_end(_TO_NEXT_PARAMETER, text, start)
    elif before.rstrip("\"' ").endswith(("{", ",")) or separator[0].startswith('":'):
        yield _stripped(text, start, _match_end(_TO_NEXT_ITEM, text, start))
    elif separator[0] in ("=", " ") or name.startswith("--"):
        start += text.startswith(("'", '"'), start)  # a quote that is never closed
        yield start, _match_end(_TO_SPACE, text, start)
    else:
        yield from _block_spans(text, start, before, name)


def _item_spans(text: str, start: int, name: str) -> Iterator[tuple[int, int]]:
    """The values of a bracketed list or mapping."""
    is_list = text[start] == "["
    if is_group_of_secrets(name) or (is_list and words(name)[-1] != "token"):
        end = text.find("]" if is_list else "}", start, start + 10_000)
        end = max(end, _match_end(_TO_NEXT_ITEM, text, start))
        for item in _ITEM.finditer(text, start, end):
            if not item[4]:
                yield item.span(item.lastindex or 0)
        yield end, end


def _block_spans(text: str, start: int, before: str, name: str) -> Iterator[tuple[int, int]]:
    """A YAML-style value: the rest of its line, and the lines indented under it."""
    end = start if text.startswith("#", start) else _match_end(_TO_LINE_END, text, start)
    first = text[start:end].strip()
    is_alias = first.startswith("*") and first[1:] in _anchors(text)
    if first.rstrip("+-0123456789") not in ("|", ">") and not is_alias:
        yield _stripped(text, start + first.startswith(("'", '"')), end)
    while line := _LINE.match(text, end):
        end = line.end()
        if not line[2] or line[2].startswith("#"):
            continue
        listed = not first and line[2].startswith("- ")
        if len(line[1]) + listed <= len(before):
            break
        if nested := _NESTED_LINE.match(text, line.start(2), end):
            if not nested[1] or is_group_of_secrets(name):
                yield nested.span(2)
            elif first:
                yield line.span(2)
    end = end if line else len(text)
    yield end, end


@lru_cache(maxsize=1)
def _anchors(text: str) -> frozenset[str]:
    return frozenset(_ANCHOR.findall(text))


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _stripped(text: str, start: int, end: int) -> tuple[int, int]:
    return start, start + len(text[start:end].rstrip())
