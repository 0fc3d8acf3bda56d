"""The transport for `wandb://ENTITY/PROJECT`. Objects are the files of one run in that project."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from guard.remotes.transport import RemoteError, Transport
from guard.remotes.wandb.sdk import SdkProcess


def connect(url: str) -> Transport:
    if not (found := re.fullmatch(r"wandb://([^/\\#?%:@]+/[^/\\#?%:@]+)/?", url)):
        raise RemoteError("write a W&B remote as wandb://ENTITY/PROJECT")
    return _WandbTransport(found[1])


class _WandbTransport:
    def __init__(self, target: str) -> None:
        self._target, self._sdk = target, SdkProcess()

    def list(self, folder: str) -> dict[str, int]:
        sizes: dict[str, int] = self._sdk.call("list_files", target=self._target, folder=folder)
        return sizes

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self._staged(name) as (root, file):
            self._sdk.call("download", target=self._target, name=name, root=root)
            return file.read_bytes()[start:end]

    def write(self, objects: Iterable[tuple[str, bytes]], mode: int = 0o666) -> None:
        for name, data in objects:
            with self._staged(name) as (root, file):
                file.write_bytes(data)
                self._sdk.call("upload", target=self._target, name=name, root=root)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self._sdk.call("delete", target=self._target, name=name)

    def close(self) -> None:
        self._sdk.close()

    @contextmanager
    def _staged(self, name: str) -> Iterator[tuple[str, Path]]:
        """Yield a root and a temporary file under it, since the SDK transfers only files."""
        if not re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", name):
            raise RemoteError(f"wandb://{self._target} cannot hold the name {name!r}")
        try:
            root = self._sdk.scratch / "passing"
            (file := root / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                yield str(root), file
            finally:
                file.unlink(missing_ok=True)
        except OSError as error:
            raise RemoteError(f"cannot use the temporary folder: {error.strerror}") from None
