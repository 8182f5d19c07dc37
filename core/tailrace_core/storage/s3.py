"""Amazon S3 and compatible stores, through s3fs.

Invariant: keys go to S3 as they are. s3fs's own `rm`, `mv` and `ls` expand wildcards, cache
listings or hide a failed delete, so those are made as plain S3 calls.
"""

import asyncio
import base64
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import aiohttp
import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions
from fsspec.asyn import sync

from tailrace_core import options
from tailrace_core.config import Config
from tailrace_core.errors import StorageError
from tailrace_core.storage.driver import (
    CONNECT_TIMEOUT_S,
    SILENCE_TIMEOUT_S,
    Fault,
    FileInfo,
    credentials_have_worked,
)
from tailrace_core.storage.objects import ObjectDriver, fault_of_reply

_PART_BYTES = 16 * 2**20
_MOST_PARTS = 10_000
_BYTES_PER_EXTRA_TIMEOUT = 2 * 2**20
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)
# Other failures of TLS, such as a handshake that is cut off, pass.
_WRONG_TLS = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE")
_DIRECTORY_BUCKET = "--x-s3"
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class _CredentialsError(Exception):
    """Set apart from the store's errors, or a missing token file would pass for a missing key."""

    def __init__(self, reason: Exception) -> None:
        super().__init__(f"The look-up of AWS credentials failed: {reason}")
        self.reason = reason


class _OneAttempt(s3fs.S3FileSystem):  # type: ignore[misc]
    retries = 1
    session: Any

    async def set_session(self, *args: Any, **kwargs: Any) -> Any:
        """Precedes every call. A client that was made with no credentials would never get any."""
        if not (self.key or self.secret):
            try:
                if self.session is None:
                    self.session = AioSession()
                    if region := self.client_kwargs["region_name"]:
                        self.session.set_config_variable("region", region)  # Where STS is asked.
                if (credentials := await self.session.get_credentials()) is None:
                    raise exceptions.NoCredentialsError
                await credentials.get_frozen_credentials()
            except Exception as error:
                raise _CredentialsError(error) from None
            credentials_have_worked.set()
        return await super().set_session(*args, **kwargs)


class S3Driver(ObjectDriver):
    advice = "Check that the bucket exists, and s3.endpoint, s3.access-key and s3.secret-key."

    def __init__(self, root: str, bucket: str, config: Config) -> None:
        super().__init__(root)
        self._bucket = bucket
        self._takes_md5 = not bucket.endswith(_DIRECTORY_BUCKET)
        endpoint = config[options.S3_ENDPOINT]
        self._fs = _OneAttempt(
            key=config[options.S3_ACCESS_KEY],
            secret=config[options.S3_SECRET_KEY],
            endpoint_url=f"https://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
            client_kwargs={"region_name": config[options.S3_REGION]},
            config_kwargs={
                "connect_timeout": CONNECT_TIMEOUT_S,
                "read_timeout": SILENCE_TIMEOUT_S,
                "retries": {"total_max_attempts": 1},
                "s3": {"addressing_style": "path" if config[options.S3_PATH_STYLE] else "auto"},
                # Many compatible stores reject the checksum trailers that are botocore's default.
                "request_checksum_calculation": "when_required",
            },
            use_listings_cache=False,
            # Concurrent reads begin with a HEAD, whose errors do not say what is wrong.
            max_concurrency=1,
        )
        self._fs.loop.set_exception_handler(_log_unless_link_broke)

    def classify(self, error: Exception) -> Fault:
        if isinstance(error, _CredentialsError):
            passes = (
                credentials_have_worked.is_set()
                or self.classify(error.reason) is Fault.UNAVAILABLE
                or _reply(error.reason).get("Error", {}).get("Code") == "IDPCommunicationError"
            )
            return Fault.UNAVAILABLE if passes else Fault.REFUSED
        if reply := _reply(error):
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return fault_of_reply(status, reply["Error"].get("Code", ""))
        if isinstance(error, FileNotFoundError):
            return Fault.MISSING
        if isinstance(error, _NETWORK_ERRORS) and not _WRONG_TLS.search(str(error)):
            return Fault.UNAVAILABLE
        return Fault.REFUSED

    def head(self, key: str) -> FileInfo:
        reply = self._call("head_object", Key=key)
        return self._info(key, reply["ContentLength"], reply["LastModified"])

    def scan(self, prefix: str, delimiter: str, page_size: int = 1000) -> Iterator[FileInfo]:
        request = {"Prefix": prefix, "Delimiter": delimiter, "MaxKeys": page_size}
        while True:
            page = self._call("list_objects_v2", **request)
            for folder in page.get("CommonPrefixes", ()):
                yield FileInfo(f"{self.root}/{folder['Prefix']}", 0, 0, is_dir=True)
            for file in page.get("Contents", ()):
                yield self._info(file["Key"], file["Size"], file["LastModified"])
            if not page["IsTruncated"]:
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, path: str, start: int, end: int | None) -> bytes:
        try:
            data: bytes = self._fs.cat_file(self._s3fs_path(path[1:]), start=start or None, end=end)
        except OSError as error:
            if _reply(error).get("Error", {}).get("Code") == "InvalidRange":
                return b""
            raise
        return data

    def put(self, path: str, source: BinaryIO) -> None:
        key = path[1:]
        self._s3fs_path(key)
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        if size <= _PART_BYTES:
            self._call("put_object", Key=key, Body=source.read())
            return
        upload = {
            "Key": key,
            "UploadId": self._call("create_multipart_upload", Key=key)["UploadId"],
        }
        try:
            parts: list[dict[str, object]] = []
            while body := source.read(max(_PART_BYTES, size // _MOST_PARTS + 1)):
                number = len(parts) + 1
                reply = self._call("upload_part", **upload, PartNumber=number, Body=body)
                parts.append({"PartNumber": number, "ETag": reply["ETag"]})
            self._call("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
        except Exception:
            with suppress(Exception):
                self._call("abort_multipart_upload", **upload)
            raise

    def version(self, path: str) -> str | None:
        try:
            return str(self._call("head_object", Key=path[1:])["ETag"])
        except FileNotFoundError:
            return None

    def put_if(self, path: str, data: bytes, version: str | None) -> None:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        self._call("put_object", Key=path[1:], Body=data, **condition)

    def copy_key(self, source: str, target: str) -> None:
        self._fs.cp_file(self._s3fs_path(source), self._s3fs_path(target))

    def delete_keys(self, keys: list[str]) -> None:
        for key in filter(_NOT_IN_XML.search, keys):
            self._call("delete_object", Key=key)
        if not (batch := [{"Key": key} for key in keys if not _NOT_IN_XML.search(key)]):
            return
        request = {"Objects": batch, "Quiet": True}
        if self._takes_md5:
            client = sync(self._fs.loop, self._fs.set_session)
            client.meta.events.register("before-call.s3.DeleteObjects", _use_md5, __name__)
        # The call succeeds even when some keys were not deleted.
        for failure in self._call("delete_objects", Delete=request).get("Errors", ()):
            if failure["Code"] != "NoSuchKey":
                raise exceptions.ClientError({"Error": failure}, "DeleteObjects")

    def _call(self, method: str, **request: Any) -> Any:
        if "Body" in request and self._takes_md5:
            # A bucket with Object Lock retention refuses an upload that has no checksum.
            request["ContentMD5"] = _md5(request["Body"])
        # The read timeout starts once a body is sent, so a send that stalls needs a deadline too.
        size = len(request.get("Body", b""))
        deadline_s = SILENCE_TIMEOUT_S * (1 + size / _BYTES_PER_EXTRA_TIMEOUT) if size else None

        async def bounded() -> Any:
            async with asyncio.timeout(deadline_s):
                return await self._fs._call_s3(method, Bucket=self._bucket, **request)

        return sync(self._fs.loop, bounded)

    def _info(self, key: str, size: int, modified: Any) -> FileInfo:
        # HEAD gives whole seconds and a listing may give more, but the two must agree.
        return FileInfo(f"{self.root}/{key}", size, int(modified.timestamp()), is_dir=False)

    def _s3fs_path(self, key: str) -> str:
        if "?versionId=" in key:
            raise StorageError(f"{self.root}/{key}: a name on S3 cannot hold '?versionId='.")
        return f"{self._bucket}/{key}"


def _log_unless_link_broke(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """aiohttp fails the request, and also leaves the error in the task that sent its body."""
    if not isinstance(context.get("exception"), aiohttp.ClientConnectionError):
        loop.default_exception_handler(context)


def _use_md5(params: dict[str, Any], **_: object) -> None:
    """Many stores refuse a delete with botocore's CRC32, which directory buckets take."""
    params["context"].pop("checksum", None)
    params["headers"]["Content-MD5"] = _md5(params["body"])


def _md5(body: bytes) -> str:
    return base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()


def _reply(error: Exception) -> dict[str, Any]:
    """S3's error reply, which s3fs puts behind an OSError. Empty if there was none."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, exceptions.ClientError):
            return dict(candidate.response)
    return {}
