"""The transport for S3 and compatible servers, through s3fs. It uses the AWS SDK's settings."""

import io
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiobotocore.session import AioSession
from botocore import exceptions
from s3fs import S3FileSystem

from guard.core.threads import signals_blocked
from guard.remotes.transport import TIMEOUT_S, MissingError, RemoteError, UnreachableError

_REQUEST_TIMEOUT_S = 600.0  # the SDK has no timeout for an upload that the server stops reading
_NO_CREDENTIALS = (
    "no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
    "For an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false"
)
_EXPIRED = "the S3 login has expired or is not valid ({}); log in again, or renew the AWS_ keys"
# The SDK's exceptions and the servers' codes for a login have one of these in their names.
_LOGIN_WORDS = ("Token", "SSO", "Login", "Credential", "Expired", "Grant", "MFA")
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)

logging.getLogger("aiobotocore").addHandler(logging.NullHandler())  # or it prints tracebacks


def connect(url: str) -> "S3Transport":
    with _as_remote_errors(), signals_blocked():  # fsspec starts a thread, and keeps it
        return S3Transport(url)


class S3Transport:
    def __init__(self, url: str) -> None:
        self._bucket, _, folder = url.removeprefix("s3://").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        session = AioSession()
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            # With no keys, the SDK would wait on an address that only EC2 answers.
            session.get_component("credential_provider").remove("iam-role")
        self._files = S3FileSystem(
            session=session,
            skip_instance_cache=True,
            use_listings_cache=False,
            config_kwargs={
                "connect_timeout": TIMEOUT_S,
                "read_timeout": TIMEOUT_S,
                "retries": {"total_max_attempts": 1},
            },
        )
        # Otherwise asyncio logs a traceback when a broken connection is garbage-collected.
        self._files.loop.set_exception_handler(lambda loop, context: None)
        self._files.retries = 1  # `Remote.with_retries` does the retrying

    def list(self, folder: str) -> dict[str, int]:
        """Avoids s3fs's `ls`, which cannot tell a missing bucket from an empty folder."""
        sizes: dict[str, int] = {}
        query = {"Prefix": f"{self._prefix}{folder}/", "Delimiter": "/"}
        while True:
            page = self._call("list_objects_v2", **query)
            for item in page.get("Contents", ()):
                sizes[item["Key"].removeprefix(self._prefix)] = item["Size"]
            if not page.get("IsTruncated"):
                return sizes
            query["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        path = f"{self._bucket}/{self._prefix}{name}"
        with _as_remote_errors():
            data: bytes = self._files.cat_file(
                path, start=start, end=end, timeout=_REQUEST_TIMEOUT_S
            )
        return data

    def write(self, objects: Iterable[tuple[str, bytes]], mode: int = 0o666) -> None:
        for name, data in objects:
            # One request, so the object is whole or absent. The SDK would copy plain bytes.
            with io.BytesIO(data) as body:
                self._call("put_object", Key=self._prefix + name, Body=body)
            del data  # free it before the next pack is built

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self._call("delete_object", Key=self._prefix + name)

    def close(self) -> None:
        """s3fs closes its connections when it is collected."""
        with suppress(AttributeError):
            del self._files

    def _call(self, method: str, **arguments: object) -> Any:
        with _as_remote_errors():
            return self._files.call_s3(
                method, Bucket=self._bucket, timeout=_REQUEST_TIMEOUT_S, **arguments
            )


@contextmanager
def _as_remote_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # s3fs passes on the errors of botocore, aiohttp and asyncio
        is_the_sdks = isinstance(error, exceptions.BotoCoreError)
        raise _to_remote_error(error if is_the_sdks else error.__cause__ or error) from None


def _to_remote_error(error: BaseException) -> RemoteError:
    """The SDK's messages may quote a URL or a key, so only its error codes and types are used."""
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return RemoteError(_NO_CREDENTIALS)
    if isinstance(error, exceptions.ProfileNotFound | exceptions.ConfigParseError):
        return RemoteError(str(error))
    if isinstance(error, RuntimeError) and "expired" in str(error):  # it has no type of its own
        return RemoteError(_EXPIRED.format("its source gives only expired keys"))
    kind = type(error).__name__
    if isinstance(error, exceptions.BotoCoreError) and not isinstance(error, _BROKEN_CONNECTION):
        if any(word in kind for word in _LOGIN_WORDS):
            return RemoteError(_EXPIRED.format(kind))
        return RemoteError(f"the AWS settings cannot be used ({kind})")
    if not isinstance(error, exceptions.ClientError):
        return UnreachableError(f"cannot reach the S3 server ({kind})")
    code = error.response.get("Error", {}).get("Code")
    if any(word in str(code) for word in _LOGIN_WORDS):
        return RemoteError(_EXPIRED.format(code))
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code == "NoSuchBucket":
        return RemoteError("there is no such bucket")
    if status == 404:
        return MissingError("an object is missing")
    if status in (401, 403):
        return RemoteError(f"the S3 server refused the credentials ({code}); check the AWS_ keys")
    is_temporary = status >= 500 or status in (408, 429) or code == "RequestTimeout"
    return (UnreachableError if is_temporary else RemoteError)(f"the S3 server answered {code}")
