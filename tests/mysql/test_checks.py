"""A server or a table that cannot be captured is refused first, with a fix that works."""

import pickle
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tailrace as tr
from tailrace_connectors.mysql.catalog import log_file_ends
from tailrace_core.errors import JobBuildError, TailraceError
from tests.mysql.capture import only, unique, version
from tests.support.servers.mysql import PASSWORD

TABLE = "CREATE TABLE t (id INT PRIMARY KEY)"


def fix_for(build):
    with pytest.raises(JobBuildError) as refusal:
        build()
    return re.search("[Rr]un: (.*;)", str(refusal.value))[1]


def test_wrong_settings_are_refused_with_the_statements_to_run(db, capture):
    db.run(TABLE)
    wrong = {
        "binlog_format": "MIXED",
        "binlog_row_image": "MINIMAL",
        "binlog_row_metadata": "MINIMAL",
    }
    if db.server.name == "mysql":
        wrong |= {"binlog_transaction_compression": "ON", "gtid_mode": "ON_PERMISSIVE"}
    db.run(*(f"SET GLOBAL {name} = {value}" for name, value in wrong.items()))
    fix = fix_for(lambda: capture("t"))
    db.run(fix)
    assert all(name in fix for name in wrong)
    assert capture("t").catch_up().rows("t") == []


def test_the_grants_that_are_asked_for_are_enough(db, capture):
    user = unique("user")
    db.run(TABLE, f"CREATE USER {user}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}'")
    dsn = db.server.dsn(db.name, user)
    for right in ("REPLICATION CLIENT", "SELECT"):
        fix = fix_for(lambda: capture("t", dsn=dsn))
        assert right in fix
        db.run(fix)
    job = capture("t", dsn=dsn).catch_up()
    db.run("INSERT INTO t VALUES (1)", f"REVOKE REPLICATION SLAVE ON *.* FROM {user}@'127.0.0.1'")
    assert job.catch_up().rows("t") == [(1,)]
    assert "GRANT REPLICATION SLAVE ON" in fix_for(lambda: capture("t", dsn=dsn))


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("CREATE TABLE t (a INT)", "no primary key.*ADD PRIMARY KEY"),
        ("CREATE TABLE t (a TEXT, PRIMARY KEY (a(5)))", "on a prefix"),
        (f"{TABLE} ENGINE = MyISAM", "ENGINE = InnoDB"),
        ("CREATE VIEW t AS SELECT 1 id", "kind VIEW"),
        ("CREATE TABLE T (id INT PRIMARY KEY)", "has no table"),
        ("CREATE TABLE t (id INT PRIMARY KEY, a TEXT CHARSET eucjpms)", "eucjpms.*columns="),
    ],
)
def test_tables_that_cannot_be_captured(db, capture, definition, words):
    db.run(definition)
    with pytest.raises(JobBuildError, match=words):
        capture("t")


CHILD = """CREATE TABLE c (id INT PRIMARY KEY, t INT,
    FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE)"""


def test_cascades_are_followed_where_they_are_logged_and_refused_elsewhere(db, capture):
    db.run(TABLE, CHILD, "INSERT INTO t VALUES (1), (2); INSERT INTO c VALUES (1, 1), (2, 2)")
    if db.server.name == "mysql" and version(db) >= (9, 6):
        job = capture("c").catch_up()
        db.run("DELETE FROM t WHERE id = 1")
        assert job.catch_up().rows("c") == [(2, 2)]
    else:
        with pytest.raises(JobBuildError, match="ON DELETE CASCADE, and this server does not log"):
            capture("c")
        assert capture("c", ignore_cascades=True).catch_up().rows("c") == [(1, 1), (2, 2)]


@only["mysql"]
def test_tls_modes(db, capture):
    db.run(TABLE, "INSERT INTO t VALUES (1)")
    authority = f"ssl-ca={db.server.folder}/data/ca.pem"
    for options in ("ssl-mode=DISABLED", "ssl-mode=REQUIRED", f"ssl-mode=VERIFY_CA&{authority}"):
        job = capture("t", dsn=f"{db.dsn}?{options}")
        assert job.catch_up().rows("t") == [(1,)]
        with job.source.connect() as session:
            cipher = session.rows("SHOW STATUS LIKE 'Ssl_cipher'")[0][1]
        assert bool(cipher) == ("DISABLED" not in options)
    with pytest.raises(TailraceError, match=r"refused: .*CERTIFICATE_VERIFY_FAILED"):
        capture("t", dsn=f"{db.dsn}?{authority}")


@only["mariadb"]
def test_secrets_stay_out_of_the_job_and_its_errors(db, capture, monkeypatch):
    db.run(TABLE)
    monkeypatch.setenv("DSN", db.dsn)
    monkeypatch.setenv("PW", PASSWORD)
    for dsn in (tr.Secret.env("DSN"), db.dsn.replace(PASSWORD, str(tr.Secret.env("PW")))):
        job = capture("t", dsn=dsn).catch_up()
        job.close()
        assert PASSWORD.encode() not in pickle.dumps(job.source.dsn)
        assert job.source.location() == f"mysql://127.0.0.1:{db.server.port}"
    for dsn in (db.dsn.replace(PASSWORD, "hun@ter/2"), "mysql://u:hunter", f"{db.dsn}?hunter"):
        with pytest.raises(TailraceError, match=r"Access denied|connection string") as refusal:
            capture("t", dsn=dsn)
        assert "hun" not in str(refusal.value)


@only["mariadb"]
def test_building_a_job_loads_no_kernels_and_names_a_missing_driver(db):
    db.run(TABLE)
    script = f"""
import sys, tailrace as tr
assert "pymysql" not in sys.modules
tr.StreamExecutionEnvironment().from_source(tr.MySQLCDC({db.dsn!r}).table("t"))
assert "numba" not in sys.modules
sys.modules["pymysql"] = None
tr.MySQLCDC({db.dsn!r})"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[mysql]'" in done.stderr.splitlines()[-1]


def test_an_encrypted_binlog_ends_where_its_events_do():
    files = [("log.000001", 158), ("log.000002", 158, "No"), ("log.000003", 670, "Yes")]
    ends = log_file_ends(SimpleNamespace(rows=lambda _: files))
    assert ends == [number << 40 | 158 for number in (1, 2, 3)]
