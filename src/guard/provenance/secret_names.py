"""Names."""

from itertools import pairwise

MARKER = "<redacted>"

# Every secret's name has one of these in it, which rules most text out cheaply.
HINTS = ("token", "key", "pass", "pwd", "secret", "credential", "auth", "cookie", "webhook", "sig")


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ANYWHERE = _set("password passwords passwd passphrase secret secrets apikey")
_LAST = _set(
    "credential credentials authorization cookie webhook pgpassword accesskey secretkey "
    "privatekey authkey authtoken apitoken accesstoken hftoken"
)
_ABOUT_A_SECRET = _set(
    "file path dir folder name env var arn length len size dim type stdin prompt weight bits"
)
_KINDS_OF_KEY = _set(
    "api access secret private auth account license subscription encryption signing ssh client "
    "service app wandb comet openai anthropic hf aws azure kaggle neptune roboflow"
)
_KINDS_OF_PASS = _set("db database user admin smtp mail email ftp ssh proxy redis mysql")
_VOCABULARY = _set(
    "pad padding eos bos unk unknown sep cls mask sos eot eod eol eoi boi start end stop begin "
    "special blank class image img video audio vision placeholder initializer instance modifier "
    "trigger concept prefix suffix middle delimiter separator boundary sentinel oov null space "
    "newline word text lang language task prompt think reg register max min num n per next "
    "first last new target source src tgt query patch by to"
)
_GROUPS = _set("secrets credentials keys passwords")
_NO_VALUE = _set("true false yes no on off none null ~ ??? auto")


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


def is_secret_name(name: str) -> bool:
    if not has_hint(name) or not (parts := words(name.rpartition(".")[2])):
        return False
    before, last = ["", *parts][-2:]
    if last in _ABOUT_A_SECRET:
        return False
    if last == "token":
        return before not in _VOCABULARY
    pairs = set(pairwise(parts))
    return (
        last in _LAST
        or parts in (["auth"], ["pass"])
        or not _ANYWHERE.isdisjoint(parts)
        or any(noun in ("key", "keys") and kind in _KINDS_OF_KEY for kind, noun in pairs)
        or any(noun == "token" and kind in _KINDS_OF_KEY for kind, noun in pairs)
        or (last in ("pass", "pwd") and before in _KINDS_OF_PASS)
        or (before, last) in (("webhook", "url"), ("basic", "auth"))
    )


def is_group_of_secrets(name: str) -> bool:
    """Whether every value in a mapping of this name is secret, whatever its own key."""
    return is_secret_name(name) and words(name)[-1] in _GROUPS


def is_secret(name: str, value: str) -> bool:
    """Whether `value` is a secret when it is given for `name`."""
    if not has_hint(name) or not value or value.lower() in _NO_VALUE or is_reference(value):
        return False
    last = words(name)[-1]
    if last == "token" and (value[0] in "<[" or (value.lstrip("-").isdigit() and len(value) < 7)):
        return False  # one of a vocabulary, or its number
    if last == "key" and len(value) >= 32 and value.isalnum():
        return True  # as in wandb.login(key=...)
    return is_secret_name(name)


def is_reference(value: str) -> bool:
    """Whether `value` only says where a secret is: `$HF_TOKEN`, `${oc.env:KEY}`, `key.pem`."""
    return (
        value.startswith(("${", "$(", "{{"))
        or (value[:1] == "$" and value[1:].isidentifier() and value.isupper())
        or (value[:1] == "{" and value[-1] == "}" and value[1:-1].isidentifier())
        or value.endswith((".json", ".yaml", ".yml", ".toml", ".txt", ".pem"))
    )
