"""S3, and what speaks its protocol, through fsspec's s3fs. Settings are the AWS SDK's own."""

import io
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiobotocore.session import AioSession
from botocore import exceptions
from s3fs import S3FileSystem

from guard.core.threads import signals_blocked
from guard.remotes.transport import TIMEOUT_S, MissingError, RemoteError, UnreachableError

_REQUEST_S = 600.0  # the SDK has no timeout for an upload that the server stops reading
_NO_CREDENTIALS = (
    "no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
    "For an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false"
)


def connect(url: str) -> "Bucket":
    with _failures(), signals_blocked():  # fsspec starts a thread, and keeps it
        return Bucket(url)


class Bucket:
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
        # Or a broken connection is also logged, with a traceback, as its remains are collected.
        self._files.loop.set_exception_handler(lambda loop, context: None)
        self._files.retries = 1  # guard tries again itself, and knows when to stop

    def list(self, folder: str) -> dict[str, int]:
        """Not `ls`, to which a missing bucket and an empty folder are the same."""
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
        with _failures():
            data: bytes = self._files.cat_file(path, start=start, end=end, timeout=_REQUEST_S)
        return data

    def write(self, objects: Iterable[tuple[str, bytes]]) -> None:
        for name, data in objects:
            # One request, so whole or absent. Given as bytes, it would be copied on the way out.
            with io.BytesIO(data) as body:
                self._call("put_object", Key=self._prefix + name, Body=body)
            del data  # before the next pack is made

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            self._call("delete_object", Key=self._prefix + name)

    def close(self) -> None:
        """s3fs closes its connections when it is collected."""
        with suppress(AttributeError):
            del self._files

    def _call(self, method: str, **arguments: object) -> Any:
        with _failures():
            return self._files.call_s3(method, Bucket=self._bucket, timeout=_REQUEST_S, **arguments)


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # s3fs lets through those of botocore, aiohttp and asyncio
        raise _explained(error.__cause__ or error) from None


def _explained(error: BaseException) -> RemoteError:
    """The SDK's own words may quote a URL or a key, so only its names for things are used."""
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return RemoteError(_NO_CREDENTIALS)
    if isinstance(error, exceptions.ProfileNotFound | exceptions.ConfigParseError):
        return RemoteError(str(error))
    if not isinstance(error, exceptions.ClientError):
        return UnreachableError(f"cannot reach the S3 server ({type(error).__name__})")
    code = error.response.get("Error", {}).get("Code")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if code == "NoSuchBucket":
        return RemoteError("there is no such bucket")
    if status == 404:
        return MissingError("an object is missing")
    if status in (401, 403):
        return RemoteError(f"the S3 server refused the credentials ({code}); check the AWS_ keys")
    is_passing = status >= 500 or status in (408, 429) or code == "RequestTimeout"
    return (UnreachableError if is_passing else RemoteError)(f"the S3 server answered {code}")
