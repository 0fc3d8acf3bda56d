"""Settings: flags, then the project's guard.toml, then the user's config.toml, then defaults."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from guard.core.errors import UsageError
from guard.core.paths import upward
from guard.core.units import MIB
from guard.runs.addresses import anchored, is_name, parse_remote
from guard.runs.lookup import default_runs_dir
from guard.runs.options import OPTIONS, Option, Options
from guard.runs.run import RUNS_DIR_NAME

RawValue = str | list[str]  # a value as the user typed it

_MAX_FILE_BYTES = MIB
_MAX_VALUE_LENGTH = 32_768  # shlex takes the square of a word's length
_MAX_NAME_LENGTH = 100


class Settings(Options):
    """The checked settings of a run in `cwd`. `given` has those that a user set, as typed."""

    def __init__(self, flags: Mapping[str, RawValue], cwd: Path) -> None:
        self.cwd = cwd
        self.given: dict[str, RawValue] = {}
        for option in OPTIONS.values():
            default: RawValue | None = option.default or ([] if option.many else None)
            setattr(self, option.field, _parse(option, default, ""))
        self.remotes: dict[str, str] = {}
        for file in _settings_files(cwd):
            document = _load_toml(file)
            self.remotes |= _take_remotes(document, file)
            self._apply(_settings_in(document, file), f"{file}: ")
        if runs_dir := os.environ.get("GUARD_RUNS_DIR"):
            self._apply({"runs-dir": runs_dir}, "")
        self._apply(flags, "--")
        if self.push:  # a mistyped name is better found before the run than during it
            self.remote_address(self.push)

    def value(self, name: str) -> Any:
        """A setting by its flag's name, for code that goes through several."""
        return getattr(self, OPTIONS[name].field)

    def absolute(self, paths: list[str]) -> list[str]:
        return [os.path.normpath(self.cwd / os.path.expanduser(path)) for path in paths]

    @property
    def runs_dir(self) -> Path:
        given = self._runs_dir
        path = self.cwd / os.path.expanduser(given or RUNS_DIR_NAME)
        try:
            path.stat()
        except OSError as error:  # it need not be there yet
            if error.errno == errno.ELOOP:
                raise UsageError(f"the runs folder, {path}, is a loop of symbolic links") from None
        return path.resolve() if given else default_runs_dir(self.cwd)

    @property
    def notify_urls(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.notify)))

    @property
    def default_remote(self) -> str | None:
        """The `remote` setting, else `push`, else the only one that has a name."""
        only = next(iter(self.remotes)) if len(self.remotes) == 1 else None
        return self.remote or self.push or only

    def remote_address(self, typed: str) -> str:
        """The URL or the absolute folder that a remote's name, URL or path stands for."""
        address = self._address(typed)
        if Path(address).is_relative_to(self.runs_dir):
            raise UsageError(f"{typed} is inside the runs folder; choose another place")
        return address

    def _address(self, typed: str) -> str:
        try:
            address = parse_remote(typed) or "none"
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not is_name(address):
            return anchored(address, self.cwd)
        if address not in self.remotes:
            known = f" ({', '.join(self.remotes)})" if self.remotes else ""
            raise UsageError(
                f"no remote {address!r} under [remotes] in guard.toml{known}; "
                f"for a folder, write ./{address}"
            )
        return self.remotes[address]

    def _apply(self, layer: Mapping[str, RawValue], source: str) -> None:
        for name, typed in layer.items():
            setattr(self, OPTIONS[name].field, _parse(OPTIONS[name], typed, source))
            self.given[name] = typed


def _parse(option: Option, typed: RawValue | None, source: str) -> Any:
    try:
        if isinstance(typed, list):
            return [_parse(option, item, source) for item in typed]
        if typed is not None and not typed.strip():
            raise ValueError("the value is empty")
        if typed is not None and len(typed) > _MAX_VALUE_LENGTH:
            raise ValueError(f"the value has more than {_MAX_VALUE_LENGTH:,} characters")
        if typed is not None and "\0" in typed:
            raise ValueError("the value has a NUL character in it")
        return None if typed is None else option.parse(typed)
    except ValueError as error:
        raise UsageError(f"{source}{option.name}: {error}") from None


def _settings_files(cwd: Path) -> list[Path]:
    """The settings files that exist, lowest precedence first."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    project = [file for f in upward(cwd) if os.path.exists(file := f / "guard.toml")]
    user = Path(config_home, "guard", "config.toml")
    return [user, *project[:1]] if os.path.exists(user) else project[:1]


def _take_remotes(document: dict[str, Any], file: Path) -> dict[str, str]:
    remotes = {}
    for key in [key for key in document if key.strip().lower() == "remotes"]:
        table = document.pop(key)
        if not isinstance(table, dict):
            raise UsageError(f'{file}: write [remotes], and under it NAME = "URL or folder"')
        for name, typed in table.items():
            remotes[name] = _named_remote(name, typed, file)
    return remotes


def _named_remote(name: str, typed: object, file: Path) -> str:
    try:
        if name.lower().replace("_", "-") in OPTIONS:
            raise ValueError("this is a setting, so it goes above [remotes]")
        if not is_name(name):
            raise ValueError("a name cannot have a /, : or @")
        address = parse_remote(typed) if isinstance(typed, str) else None
        if not address:
            raise ValueError("write a URL or a folder, in quotes")
    except ValueError as error:
        shown = name if is_name(name) else "a key"  # it may be a URL, with a password
        raise UsageError(f"{file}: {shown} under [remotes]: {error}") from None
    return anchored(address, file.parent)


def _settings_in(document: dict[str, Any], file: Path) -> dict[str, RawValue]:
    layer: dict[str, RawValue] = {}
    for whole_key, value in document.items():
        key = whole_key[:_MAX_NAME_LENGTH]
        name = "-".join(key.lower().replace("_", " ").split()).removeprefix("--")
        if isinstance(value, dict):
            raise UsageError(f"{file}: settings go at the top level, not under [{key}]")
        if name not in OPTIONS:
            raise UsageError(f"{file}: unknown setting {key!r}; did you mean {_nearest(name)!r}?")
        if name in layer:
            raise UsageError(f"{file}: {name} is set twice, the second time as {key!r}")
        layer[name] = _raw_value(OPTIONS[name], value, file)
    return layer


def _load_toml(file: Path) -> dict[str, Any]:
    from guard.core.toml import parse_toml  # 8 ms that a start with no settings file is spared

    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise UsageError(f"{file} is over 1 MiB, too large for a settings file")
        return parse_toml(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise UsageError(f'{file}: {error}. A setting is written like max-ram = "8G"') from None


def _raw_value(option: Option, value: object, file: Path) -> RawValue:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items) or (items is value and not option.many):
        raise UsageError(f"{file}: {option.name} takes {'text' if option.many else 'one value'}")
    if any(isinstance(item, int) and item.bit_length() > 64 for item in items):
        raise UsageError(f"{file}: {option.name}: the number is too large")
    texts = [str(item) for item in items]
    if any("\0" in text for text in texts):
        pass  # no path can be made of it, and it is refused when it is parsed
    elif option.path:
        texts = [_relative_to_file(option, text, file) for text in texts]
    elif option.parse is parse_remote:
        texts = [t if is_name(t.strip()) else anchored(t.strip(), file.parent) for t in texts]
    return texts if option.many else texts[0]


def _relative_to_file(option: Option, path: str, file: Path) -> str:
    beside = file.parent / os.path.expanduser(path)
    on_path = option.name == "python" and "/" not in path and not os.path.exists(beside)
    return path if on_path or not path.strip() else str(beside)


def _nearest(name: str) -> str:
    from difflib import get_close_matches

    return get_close_matches(name, OPTIONS, n=1, cutoff=0)[0]
