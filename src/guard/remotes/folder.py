"""The transport for a folder, such as on another disk or a network mount."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from guard.core.atomic import sync_folder, write_atomic
from guard.remotes.transport import DeniedError, MissingError, UnreachableError


class FolderTransport:
    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self, folder: str) -> dict[str, int]:
        sizes = {}
        with (
            self._as_remote_errors(),
            suppress(FileNotFoundError),
            os.scandir(self._root / folder) as found,
        ):
            for entry in found:
                with suppress(FileNotFoundError):
                    sizes[f"{folder}/{entry.name}"] = entry.stat().st_size
        return sizes

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self._as_remote_errors():
            with suppress(FileNotFoundError), open(self._root / name, "rb") as file:
                file.seek(start)
                return file.read(-1 if end is None else end - start)
            raise MissingError(f"it has no {name}")

    def write(self, objects: Iterable[tuple[str, bytes]], mode: int = 0o666) -> None:
        for name, data in objects:
            with self._as_remote_errors():
                # Only the first object creates the root. If that vanishes, its disk was unmounted.
                for folder in reversed(Path(name).parents[:-1] or [Path()]):
                    with suppress(FileExistsError):
                        (self._root / folder).mkdir()
                        sync_folder((self._root / folder).parent)
                write_atomic(self._root / name, data, mode=mode)

    def delete(self, names: Collection[str]) -> None:
        with self._as_remote_errors():
            for name in names:
                (self._root / name).unlink(missing_ok=True)

    def close(self) -> None:
        """Nothing is held open."""

    @contextmanager
    def _as_remote_errors(self) -> Iterator[None]:
        # Creating the root's parents could fill this disk if the intended one is not mounted.
        if not os.path.isdir(self._root.parent):
            raise UnreachableError(f"there is no folder {self._root.parent}; is it mounted?")
        try:
            yield
        except PermissionError as error:
            raise DeniedError(error.strerror) from None
        except OSError as error:
            raise UnreachableError(error.strerror) from None
