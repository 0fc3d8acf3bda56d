"""Decides whether a name holds a secret: `hub_token` does, `max_tokens` and `pad_token` do not.

This runs before the child starts, so it uses no regular expressions.
"""

from functools import lru_cache
from itertools import pairwise

from guard.provenance.secret_clues import is_vague, looks_like_a_key

MARKER = "<redacted>"

# Every secret's name contains one of these, so most text can be ruled out cheaply.
HINTS = ("token", "key", "pass", "pwd", "secret", "credential", "auth", "cookie", "webhook", "sig")


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SECRET_WORDS = _set("password passwords passwd passphrase secret secrets apikey")
_SECRET_LAST_WORDS = _set(
    "credential credentials authorization cookie webhook pgpassword accesskey secretkey "
    "privatekey authkey authtoken apitoken accesstoken hftoken"
)
_HARMLESS_LAST_WORDS = _set(
    "file path dir folder name env var arn length len size dim type stdin prompt weight bits"
)
_KEY_QUALIFIERS = _set(
    "api access secret private auth account license subscription encryption signing ssh client "
    "service app wandb comet openai anthropic hf aws azure kaggle neptune roboflow "
    "huggingface swanlab clearml mlflow"
)
_PASS_QUALIFIERS = _set("db database user admin smtp mail email ftp ssh proxy redis mysql")
_ML_TOKEN_QUALIFIERS = _set(
    "pad padding eos bos unk unknown sep cls mask sos eot eod eol eoi boi start end stop begin "
    "special blank class image img video audio vision placeholder initializer instance modifier "
    "trigger concept prefix suffix middle delimiter separator boundary sentinel oov null space "
    "newline word text lang language task prompt think reg register max min num n per next "
    "first last new target source src tgt query patch by to"
)
_GROUP_WORDS = _set("secrets credentials keys passwords")
_HARMLESS_VALUES = _set("true false yes no on off none null ~ ??? auto")


def words(name: str) -> list[str]:
    """The lower-case words of a name in any style: `--hub-token`, `HF_TOKEN2`, `apiKey`."""
    spaced = (
        (" " if letter.isupper() and before.islower() else "") + letter if letter.isalpha() else " "
        for before, letter in zip(" " + name, name, strict=False)
    )
    return "".join(spaced).lower().split()


def has_hint(text: str) -> bool:
    lower = text.lower()
    return any(hint in lower for hint in HINTS)


@lru_cache(maxsize=256)
def is_secret_name(name: str) -> bool:
    section, _, own = name.rpartition(".")
    if not has_hint(name) or not (parts := words(own)):
        return False
    if is_vague(own) and own.lower() != "pass":
        parts = words(section)[-1:] + parts
    before, last = ["", *parts][-2:]
    if last in _HARMLESS_LAST_WORDS:
        return False
    if last == "token":
        return before not in _ML_TOKEN_QUALIFIERS
    pairs = set(pairwise(parts))
    return (
        last in _SECRET_LAST_WORDS
        or parts in (["auth"], ["pass"])
        or not _SECRET_WORDS.isdisjoint(parts)
        or any(noun in ("key", "keys") and kind in _KEY_QUALIFIERS for kind, noun in pairs)
        or any(noun == "token" and kind in _KEY_QUALIFIERS for kind, noun in pairs)
        or (last in ("pass", "pwd") and before in _PASS_QUALIFIERS)
        or (before, last) in (("webhook", "url"), ("basic", "auth"))
    )


def is_group_of_secrets(name: str) -> bool:
    """Whether every value in a mapping of this name is secret, whatever its own key."""
    return is_secret_name(name) and words(name)[-1] in _GROUP_WORDS


def is_secret(name: str, value: str) -> bool:
    """Whether `value` is a secret when it is given for `name`."""
    if not has_hint(name) or not value or value.lower() in _HARMLESS_VALUES or is_reference(value):
        return False
    last = words(name)[-1]
    if last == "token" and (value[0] in "<[" or _is_small_number(value)):
        return False  # a tokenizer's special token, its id, or a loss per token
    if last == "key" and len(value) >= 32 and value.isalnum():
        return True
    if last == "key" and name.isupper() and len(value) >= 20 and looks_like_a_key(value):
        return "/" not in value  # any service's variable, as GROQ_KEY; not an object's path
    return is_secret_name(name)


def _is_small_number(value: str) -> bool:
    whole, _, fraction = value.lstrip("-").partition(".")
    return len(whole) < 7 and (whole + fraction).isdigit()


def is_reference(value: str) -> bool:
    """Whether `value` only says where a secret is: `$HF_TOKEN`, `${oc.env:KEY}`, `key.pem`."""
    return (
        value.startswith(("${", "$(", "{{"))
        or (value[:1] == "$" and value[1:].isidentifier() and value.isupper())
        or (value[:1] == "{" and value[-1] == "}" and value[1:-1].isidentifier())
        or value.endswith((".json", ".yaml", ".yml", ".toml", ".txt", ".pem", ".key"))
    )
