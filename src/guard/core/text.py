"""Making text safe to print on a terminal, and the form of guard's own messages."""


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out, so that it stays text."""
    return "".join(c if c.isprintable() else _spelled(c) for c in text)


def guard_message(*lines: str) -> str:
    """A message of guard's own, for stderr."""
    return "guard: " + "\n       ".join(map(printable, lines))


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
