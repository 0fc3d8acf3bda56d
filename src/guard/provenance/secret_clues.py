"""Signs of a secret that are too weak to decide alone.

They are not in `secret_names`, since a supervisor of release 0.1 has its own version of that module
loaded when it imports today's `secret_spans`.
"""


def is_vague(name: str) -> bool:
    """Whether it depends on what the name is part of, as in `wandb.key` and `sort.key`."""
    return name.lower() in ("key", "keys", "pass", "pwd")


def looks_like_a_key(value: str) -> bool:
    """Whether the value is more likely a key or a password than a word."""
    return len(value) >= 8 and any(map(str.isdigit, value)) and any(map(str.isalpha, value))
