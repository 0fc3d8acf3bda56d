"""The transport for SFTP, with the keys, known hosts and aliases that `ssh` itself uses.

It avoids fsspec's SFTP, which accepts any host key and reports a broken connection as a missing
file.
"""

import logging
import os
import posixpath
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import paramiko

from guard.remotes.transport import (
    TIMEOUT_S,
    DeniedError,
    MissingError,
    RemoteError,
    UnreachableError,
)

_READ_BYTES = 256 * 1024  # paramiko's time for one read grows with the square of its size
_KNOWN_HOSTS = "~/.ssh/known_hosts ~/.ssh/known_hosts2"
_ALL_USERS_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2"

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or it prints tracebacks


def connect(url: str) -> "SftpTransport":
    client = paramiko.SSHClient()
    try:
        with _as_remote_errors():
            _log_in(client, url)
            return SftpTransport(client, "/" + url.split("/", 3)[3])
    except BaseException:
        client.close()
        raise


class _RefuseUnknownHost:
    def __init__(self, command: str, revoked: set[str]) -> None:
        self._command, self._revoked = command, revoked

    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        if key.get_base64() in self._revoked:
            raise RemoteError(
                f"the host key of {hostname} ({key.fingerprint}) is revoked. Someone may be "
                "posing as it; ask its owner"
            )
        raise RemoteError(
            f"the host key of {hostname} ({key.fingerprint}) is not a known one. "
            f"Check it, and accept it once with: {self._command}"
        )


def _log_in(client: Any, url: str) -> None:
    try:
        address = urlsplit(url)
        port, file = address.port, os.path.expanduser("~/.ssh/config")
        config = (
            paramiko.SSHConfig.from_path(file) if os.path.exists(file) else paramiko.SSHConfig()
        )
        alias = address.netloc.rpartition("@")[2].removesuffix(f":{port}").strip("[]")
        host = config.lookup(alias)
        port = port or int(host.get("port", 22))
        revoked = _load_known_hosts(client, host)
    except (ValueError, paramiko.ConfigParseError, paramiko.hostkeys.InvalidHostKey) as error:
        raise RemoteError(f"cannot use the port, or the files in ~/.ssh: {error}") from None
    client.set_missing_host_key_policy(_RefuseUnknownHost(f"ssh -p {port} {alias}", revoked))
    if host.get("proxyjump", "none") != "none":
        raise RemoteError("ProxyJump is not supported; write ProxyCommand ssh -W %h:%p JUMP_HOST")
    proxy = host.get("proxycommand")
    client.connect(
        host["hostname"],
        port,
        username=address.username or host.get("user"),
        key_filename=[key for key in host.get("identityfile", ()) if os.path.exists(key)],
        sock=paramiko.ProxyCommand(proxy) if proxy else None,
        **{f"{stage}timeout": TIMEOUT_S for stage in ("", "banner_", "auth_", "channel_")},
    )


def _load_known_hosts(client: Any, host: Any) -> set[str]:
    """Give the client each known key that no file revokes. Returns the revoked ones, in base64."""
    files = host.get("userknownhostsfile", _KNOWN_HOSTS).split()
    files += host.get("globalknownhostsfile", _ALL_USERS_KNOWN_HOSTS).split()
    paths = filter(os.path.isfile, map(os.path.expanduser, files))
    lines = [line.split() for path in paths for line in _read(path).splitlines()]
    revoked = {word for words in lines if words[:1] == ["@revoked"] for word in words}
    if (listed := host.get("revokedhostkeys", "none")) != "none":
        text = _read(os.path.expanduser(listed))
        if text.startswith("SSHKRL"):
            raise ValueError("RevokedHostKeys must list keys as text; a KRL is not supported")
        revoked.update(text.split())
    for words in lines:  # one by one, as paramiko refuses a file that has a marker
        if len(words) >= 3 and words[0][0] not in "#@" and words[2] not in revoked:
            with suppress(paramiko.SSHException, paramiko.hostkeys.InvalidHostKey, ValueError):
                entry = paramiko.hostkeys.HostKeyEntry.from_line(" ".join(words))
                for name in entry.hostnames if entry else ():
                    client.get_host_keys().add(name, entry.key.get_name(), entry.key)
    return revoked


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None


class SftpTransport:
    def __init__(self, client: Any, root: str) -> None:
        self._client = client
        self._root = posixpath.normpath(f".{root[2:]}" if f"{root}/".startswith("/~/") else root)
        self._sftp = client.open_sftp()
        self._sftp.get_channel().settimeout(TIMEOUT_S)
        self._known_folders: set[str] = set()

    def list(self, folder: str) -> dict[str, int]:
        with _as_remote_errors(), suppress(FileNotFoundError):
            found = self._sftp.listdir_attr(f"{self._root}/{folder}")
            return {f"{folder}/{entry.filename}": entry.st_size for entry in found}
        return {}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with _as_remote_errors():
            with suppress(FileNotFoundError), self._sftp.open(f"{self._root}/{name}") as file:
                size_bytes = file.stat().st_size
                end = min(size_bytes, size_bytes if end is None else end)
                starts = range(start, end, _READ_BYTES)
                data = b"".join(file.readv([(at, min(_READ_BYTES, end - at)) for at in starts]))
                if len(data) < end - start:
                    raise EOFError
                return data
            raise MissingError(f"it has no {name}")

    def write(self, objects: Iterable[tuple[str, bytes]], mode: int = 0o666) -> None:
        for name, data in objects:
            with _as_remote_errors():
                self._put(name, data, mode)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            with _as_remote_errors(), suppress(FileNotFoundError):
                self._sftp.remove(f"{self._root}/{name}")

    def close(self) -> None:
        self._client.close()

    def _put(self, name: str, data: bytes, mode: int) -> None:
        path = f"{self._root}/{name}"
        self._make_folder(posixpath.dirname(path))
        draft = f"{posixpath.dirname(path)}/.guard-{os.urandom(8).hex()}.tmp"
        with self._sftp.open(draft, "wb") as file:
            if not mode & stat.S_IROTH:  # before it has contents. The server's umask still applies
                with suppress(OSError):  # a server with no permissions, as in front of a bucket
                    file.chmod(file.stat().st_mode & mode)
            file.set_pipelined()
            file.write(memoryview(data))
        if self._sftp.stat(draft).st_size != len(data):  # a pipelined write can fail silently
            self._sftp.remove(draft)
            raise RemoteError("the server did not take all that was sent; is its disk full?")
        self._sftp.posix_rename(draft, path)

    def _make_folder(self, folder: str) -> None:
        if folder in self._known_folders:
            return
        if folder != self._root:
            self._make_folder(posixpath.dirname(folder))
        try:
            self._sftp.mkdir(folder)
        except FileNotFoundError:
            raise RemoteError(f"the server has no folder {posixpath.dirname(folder)}") from None
        except OSError as error:  # the protocol has no error code for "it exists"
            try:
                self._sftp.stat(folder)
            except FileNotFoundError:
                raise error from None
        self._known_folders.add(folder)


@contextmanager
def _as_remote_errors() -> Iterator[None]:
    try:
        yield
    except paramiko.BadHostKeyException as error:
        raise RemoteError(
            f"the host key of {error.hostname} is not the one in known_hosts. Someone may be "
            "posing as it; ask its owner"
        ) from None
    except PermissionError:
        raise DeniedError("permission denied") from None
    except (paramiko.SSHException, paramiko.SFTPError, OSError, EOFError) as error:
        # After the server has refused a key, paramiko tries to read its file as each other kind.
        words = ("authentication", "private key", "key file", "unpack requires", "encountered")
        if isinstance(error, paramiko.SSHException) and any(w in str(error).lower() for w in words):
            raise RemoteError(
                "the server accepted no key; add one with ssh-add, or as IdentityFile in "
                "~/.ssh/config"
            ) from None
        why = getattr(error, "strerror", None) or str(error) or "the connection broke"
        raise UnreachableError(f"cannot reach the server ({why.strip(': ')})") from None
