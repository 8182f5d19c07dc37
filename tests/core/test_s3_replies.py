"""What S3 and its relatives may demand or answer, and MinIO does not, from a scripted server."""

import base64
import gc
import hashlib
import io
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import BaseRequestHandler

import pytest

from tailrace_core.config import Config
from tailrace_core.errors import OutageError, StorageError
from tailrace_core.storage import Storage
from tailrace_core.storage.driver import Fault
from tailrace_core.storage.s3 import S3Driver

SETTINGS = {"s3.access-key": "test", "s3.secret-key": "test", "s3.region": "us-east-1"}


@contextmanager
def listening(handler, scheme="http"):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            endpoint = f"{scheme}://127.0.0.1:{server.server_port}"
            yield Config(SETTINGS | {"s3.endpoint": endpoint})
        finally:
            server.shutdown()


@contextmanager
def serving(handler, scheme="http"):
    with listening(handler, scheme) as config:
        yield Storage(config)


def scripted(requests, **replies):
    """For each method, the statuses and bodies to answer with in turn."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # An upload waits for "100 Continue".

        def answer(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            requests.append((self.command, self.headers, body))
            status, text = replies[self.command].pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(text.encode())

        do_HEAD = do_POST = do_PUT = answer

    return serving(Handler)


def error(code):
    return f"<Error><Code>{code}</Code></Error>"


def test_a_delete_has_the_checksum_that_all_stores_know_and_outlasts_throttling():
    one_key_failed = f"<DeleteResult>{error('InternalError')}</DeleteResult>"
    replies = [(400, error("KMS.ThrottlingException")), (200, one_key_failed), (200, "<Done/>")]
    with scripted(requests := [], POST=replies) as storage:
        storage.delete(["s3://bucket/a", "s3://bucket/b"])
    assert len(requests) == 3
    for _, headers, body in requests:
        assert headers["Content-MD5"] == base64.b64encode(hashlib.md5(body).digest()).decode()
        assert "x-amz-checksum-crc32" not in headers


def test_an_upload_has_a_checksum_and_is_repeated_if_it_arrives_damaged():
    with scripted(requests := [], PUT=[(400, error("BadDigest")), (200, "")]) as storage:
        storage.write("s3://bucket/a", b"abc")
    # The digest of "abc" in RFC 1321.
    digest = base64.b64encode(bytes.fromhex("900150983cd24fb0d6963f7d28e17f72")).decode()
    assert [headers["Content-MD5"] for _, headers, _ in requests] == [digest] * 2


def test_a_rename_deletes_nothing_after_a_copy_that_failed_under_a_status_of_200():
    copies = [(200, error("InternalError")), (200, "<CopyObjectRes"), (200, "<CopyObjectResult/>")]
    replies = {"HEAD": [(200, "")] * 3, "PUT": copies, "POST": [(200, "<Done/>")]}
    with scripted(requests := [], **replies) as storage:
        storage.rename("s3://bucket/a", "s3://bucket/b")
    assert [method for method, _, _ in requests if method != "HEAD"] == ["PUT"] * 3 + ["POST"]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [(b"\x15\x03\x03\x00\x02\x02\x50", OutageError), (b"HTTP/1.1 400 Bad\r\n\r\n", StorageError)],
    ids=["an internal error", "no TLS"],
)
def test_a_failed_handshake_is_final_only_if_the_settings_are_wrong(reply, kind):
    def handle(link, *_):
        link.recv(1 << 16)
        link.sendall(reply)
        link.recv(1 << 16)

    with serving(handle, "https") as storage, pytest.raises(kind, match="SSL"):
        storage.read("s3://bucket/a")


def test_a_link_that_breaks_under_an_upload_leaves_no_traceback_in_the_log(caplog):
    with listening(BaseRequestHandler) as config:
        driver = S3Driver("s3://bucket", "bucket", config)
        for _ in range(50):
            with pytest.raises(Exception, match=r"closed|connect|reset") as raised:
                driver.put("/key", io.BytesIO(b"data"))
            assert driver.classify(raised.value) is Fault.UNAVAILABLE
    gc.collect()
    assert not caplog.records
