"""Filling in the templates. All that comes from a run is escaped, and stays text."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from guard.core import __version__, clock
from guard.core.text import plural, printable
from guard.views import wording
from guard.views.facts import event_text

STATIC_DIR = Path(__file__).with_name("static")

_MAX_TEXT_LENGTH = 4000


def render(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def _as_text(value: object) -> object:
    """Spell out what cannot be printed, and cut what is too long to be meant for a reader."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    text = value if len(value) <= _MAX_TEXT_LENGTH else f"{value[:_MAX_TEXT_LENGTH]}…"
    return text if text.isprintable() else printable(text)


def _joined(words: str | Sequence[str]) -> str:
    return words if isinstance(words, str) else " ".join(words)


def utc_time(stamp: str) -> str:
    with suppress(ValueError):
        return clock.stamp(clock.epoch_s(stamp))[:19].replace("T", " ") + " UTC"
    return "?"


_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals |= {
    "version": __version__,
    "wording": wording,
    "plural": plural,
    "utc_time": utc_time,
}
_ENVIRONMENT.filters |= {"joined": _joined, "event_text": event_text}
