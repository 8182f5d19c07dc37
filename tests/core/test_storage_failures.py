"""What storage says when a store is down, full or refuses, and what survives."""

import json
import os
import re
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import oss2
import pytest

from tailrace_core.config import Config
from tailrace_core.errors import OutageError, StorageError
from tailrace_core.storage import Storage, hdfs, join_url, s3, webhdfs
from tests.support.servers.ports import free_port
from tests.support.servers.server import http

only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)
only_hadoop = pytest.mark.parametrize("store", ["hdfs", "webhdfs"], indirect=True)
only_remote = pytest.mark.parametrize("store", ["s3", "hdfs", "webhdfs"], indirect=True)


def errors_of_every_call(storage, url):
    def close_writer():
        with storage.open_write(url) as file:
            # More than a socket's buffers hold, so that sending can stall.
            file.write(b"x" * 12 * 2**20)

    calls = [
        lambda: storage.read(url),
        lambda: storage.exists(url),
        lambda: storage.list(url),
        lambda: storage.glob(f"{url}/*"),
        lambda: storage.write(url, b"x"),
        lambda: storage.rename(url, f"{url}2"),
        lambda: storage.delete([url]),
        lambda: storage.delete_tree(url),
        close_writer,
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.exception() for future in [pool.submit(call) for call in calls]]


def assert_all(errors, kind, text):
    assert [(type(error), text in str(error)) for error in errors] == [(kind, True)] * len(errors)


@only_remote
def test_an_outage_is_never_a_missing_file_and_the_client_recovers(store):
    storage, url = Storage(Config(store.config)), join_url(store.url, "file")
    storage.write(url, b"kept")
    with store.server.stopped():
        assert_all(errors_of_every_call(storage, url), OutageError, url)
    assert storage.read(url) == b"kept"
    storage.write(url, b"again")
    assert storage.read(url) == b"again"


@only_remote
def test_a_store_that_never_answers_is_an_outage(store, monkeypatch):
    url = join_url(store.url, "file")
    Storage(Config(store.config)).write(url, b"kept")
    with monkeypatch.context() as patch, store.server.frozen():
        for driver in (s3, hdfs, webhdfs):
            patch.setattr(driver, "SILENCE_TIMEOUT_S", 0.1)
        assert_all(errors_of_every_call(Storage(Config(store.config)), url), OutageError, url)


@only_s3
@pytest.mark.parametrize("key", ["s3.secret-key", "s3.access-key"])
def test_wrong_credentials_are_final_and_stay_secret(store, key):
    wrong = "not-the-" + "right-one"
    errors = errors_of_every_call(Storage(Config(store.config | {key: wrong})), store.url)
    assert_all(errors, StorageError, "s3.secret-key")
    for error in errors:
        assert wrong not in "".join(traceback.format_exception(error))


@only_s3
def test_a_missing_bucket_is_not_a_missing_file(store):
    errors = errors_of_every_call(Storage(Config(store.config)), "s3://no-such-bucket/file")
    assert_all(errors, StorageError, "bucket does not exist")


@only_hadoop
def test_a_user_without_permission_is_refused(store, monkeypatch):
    Storage(Config()).write(join_url(store.url, "file"), b"x")
    monkeypatch.setenv("HADOOP_USER_NAME", "guest")
    with pytest.raises(StorageError, match=r"Permission denied.*HADOOP_USER_NAME"):
        Storage(Config()).write(join_url(store.url, "other"), b"x")


@only_hadoop
def test_a_name_that_hdfs_forbids_is_final(store):
    with pytest.raises(StorageError, match="12:00"):
        Storage(Config()).write(join_url(store.url, "12:00"), b"x")


@only_hadoop
def test_a_used_up_quota_is_a_full_disk(store):
    storage, url = Storage(Config()), join_url(store.url, "file")
    storage.write(url, b"kept")
    folder = "/" + store.url.split("/", 3)[3]
    owner = json.loads(http(store.server.http_port, f"/webhdfs/v1{folder}?op=GETFILESTATUS"))
    query = f"op=SETQUOTA&storagespacequota=10&user.name={owner['FileStatus']['owner']}"
    http(store.server.http_port, f"/webhdfs/v1{folder}?{query}", "PUT")
    with pytest.raises(OutageError, match="full or over its quota"):
        storage.write(url, b"too much for the quota")
    assert [storage.read(entry.url) for entry in storage.list(store.url)] == [b"kept"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="This system has no /dev/full.")
@pytest.mark.parametrize("size", [1, 2**20])
def test_a_full_disk_is_an_outage(tmp_path, size):
    storage, full, source = Storage(Config()), tmp_path / "full", tmp_path / "source"
    full.symlink_to("/dev/full")
    source.write_bytes(b"x" * size)
    with pytest.raises(OutageError, match="disk is full"), storage.open_write(str(full)) as file:
        file.write(b"x" * size)
    with pytest.raises(OutageError, match="disk is full"):
        storage.upload(source, str(full))
    with pytest.raises(OutageError, match="disk is full"):
        storage.download(str(source), full)


def test_a_local_write_syncs_the_file_and_each_new_folder_entry(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_ino), fsync(fd)))
    storage, file = Storage(Config()), tmp_path / "a" / "b" / "file"
    storage.write(str(file), b"x")
    assert set(synced) == {path.stat().st_ino for path in (file, *file.parents[:3])}
    assert synced[-1] == file.parent.stat().st_ino
    synced.clear()
    storage.open_write(str(tmp_path / "other")).close()
    assert synced == [(tmp_path / "other").stat().st_ino, tmp_path.stat().st_ino]


@pytest.mark.parametrize("store", ["local", "hdfs"], indirect=True)
def test_a_reader_never_sees_part_of_a_write(store):
    storage, url = Storage(Config()), join_url(store.url, "pointer")
    versions = [bytes([n]) * 200_000 for n in range(6)]
    storage.write(url, versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [storage.write(url, version) for version in versions])
        while not writing.done():
            assert storage.read(url) in versions
        writing.result()


@only_hadoop
def test_a_rename_whose_reply_is_lost_succeeds(store, monkeypatch):
    driver = {"hdfs": hdfs.HdfsDriver, "webhdfs": webhdfs.WebHdfsDriver}[store.kind]
    storage, rename = Storage(Config()), driver.rename
    storage.write(join_url(store.url, "a"), b"x")

    def lose_reply(self, source, target):
        rename(self, source, target)
        raise webhdfs.requests.ConnectionError("reset")

    monkeypatch.setattr(driver, "rename", lose_reply)
    storage.rename(join_url(store.url, "a"), join_url(store.url, "b"))
    assert [entry.name for entry in storage.list(store.url)] == ["b"]


def test_oss_without_its_driver_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "oss2", None)
    with pytest.raises(StorageError, match=r"pip install '\.\[oss\]'"):
        Storage(Config()).read("oss://bucket/file")


def test_oss_needs_an_endpoint_that_answers():
    with pytest.raises(StorageError, match=r"fs\.oss\.endpoint"):
        Storage(Config()).read("oss://bucket/file")
    storage = Storage(Config({"fs.oss.endpoint": f"http://127.0.0.1:{free_port()}"}))
    assert_all(errors_of_every_call(storage, "oss://bucket/file"), OutageError, "unavailable")


def test_oss_against_the_part_of_its_protocol_that_minio_shares(minio, monkeypatch):
    """There is no OSS server to run. Signing and copying differ from S3's and are not covered."""
    parse = oss2.xml_utils.parse_list_objects

    def parse_s3_listing(result, body):
        """OSS's listing is S3's with a type, and without the namespace and the milliseconds."""
        body = body.replace(b"<Contents>", b"<Contents><Type>Normal</Type>")
        return parse(result, re.sub(rb"\.\d+Z<", b".000Z<", re.sub(rb' xmlns=".*?"', b"", body)))

    monkeypatch.setattr(oss2.xml_utils, "parse_list_objects", parse_s3_listing)
    bucket = minio.new_bucket()
    statement = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:*"],
        "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    minio.client().call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    storage, root = Storage(Config({"fs.oss.endpoint": minio.endpoint})), f"oss://{bucket}"
    storage.write(f"{root}/a/file", b"0123456789")
    storage.copy(f"{root}/a/file", f"{root}/a/b/copy")
    assert minio.client().cat_file(f"{bucket}/a/b/copy") == b"0123456789"
    assert [storage.read(f"{root}/a/file", n, n + 4) for n in (0, 8, 20)] == [b"0123", b"89", b""]
    assert [(e.name, e.is_dir) for e in storage.list(f"{root}/a")] == [("b", True), ("file", False)]
    storage.delete_tree(f"{root}/a")
    assert not storage.exists(f"{root}/a/file")
