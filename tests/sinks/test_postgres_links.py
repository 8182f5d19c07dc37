"""PostgresSink's connection: who shares it, where its secret stays, and when it counts as dead."""

import pickle
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import quote

import pytest

import tailrace as tr
from tailrace_connectors.postgres.connection import Session
from tailrace_connectors.postgres_sink import transaction
from tailrace_connectors.postgres_sink.values import copy_text
from tailrace_core.errors import OutageError
from tests.sinks.driving import PAIR, rows, session_of
from tests.support.cluster import wait_until
from tests.support.relay import Relay
from tests.support.servers.postgres import PASSWORD

_WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = %s"


def test_sinks_with_different_options_each_get_their_own(db):
    db.run("CREATE SCHEMA east; CREATE SCHEMA west")
    with tr.testing.Harness() as harness:
        stream = harness.source(PAIR)
        for schema, table in (("east", "t"), ("west", "t"), ("west", "u")):
            options = quote(f"-c search_path={schema}")
            stream.sink_to(tr.PostgresSink(f"{db.dsn}?options={options}", table))
        harness.push([(1, "a")])
        harness.finish()
    assert rows(db, "east.t") == rows(db, "west.t") == rows(db, "west.u") == [(1, "a")]
    assert len(db.rows("SELECT DISTINCT writer FROM west.tailrace_commits")) == 1


@pytest.mark.parametrize("whole", [True, False])
def test_the_string_or_its_password_may_be_a_secret(db, drive, monkeypatch, whole):
    monkeypatch.setenv("TARGET", db.dsn if whole else PASSWORD)
    secret = tr.Secret.env("TARGET")
    sink = tr.PostgresSink(secret if whole else db.dsn.replace(PASSWORD, str(secret)), "t")
    saved = drive((sink, PAIR)).write([(1, "a")]).commit()
    assert rows(db) == [(1, "a")]
    assert PASSWORD.encode() not in pickle.dumps(sink) + saved.state + sink.location().encode()


@pytest.fixture
def relay(postgres):
    with closing(Relay(postgres.port)) as made:
        yield made


def through(relay, db):
    dsn = db.server.dsn(db.name, port=relay.address.rpartition(":")[2])
    return tr.PostgresSink(dsn, "t", key="id"), PAIR


@pytest.fixture
def looking(monkeypatch):
    """Once this is set, sessions ask about their long statements often. Before, never."""
    started, watch = threading.Event(), Session._watch

    def hurried(session, done):
        def wait(_):
            while not done.wait(0.05) and not started.is_set():
                pass
            return done.is_set()

        return watch(session, SimpleNamespace(wait=wait))

    monkeypatch.setattr(Session, "_watch", hurried)
    return started


def test_a_link_that_dies_in_the_copy_is_noticed_while_the_server_lives(
    db, drive, relay, looking, monkeypatch
):
    job = drive(through(relay, db))
    session = session_of(job)
    # Only the open link goes through the relay, so the server can still be asked about it.
    session.dsn = tr.PostgresSink(db.dsn, "t").dsn
    with ExitStack() as outage, monkeypatch.context() as patch:

        def cutting(*arguments):
            outage.enter_context(relay.cut())
            looking.set()
            return copy_text(*arguments)

        patch.setattr(transaction, "copy_text", cutting)
        with pytest.raises(OutageError):
            job.write([(1, "a")]).commit()
    looking.clear()
    job.restart()
    assert rows(db) == [(1, "a")]


def test_a_slow_commit_is_waited_for_until_its_link_dies(db, drive, relay, looking, monkeypatch):
    job = drive(through(relay, db))
    db.run("""CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS
        $$BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END$$;
        CREATE TRIGGER wait AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION wait()""")
    looks, look = [], Session._stall
    monkeypatch.setattr(Session, "_stall", lambda self: looks.append(look(self)) or looks[-1])
    with db.connect() as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        commit = job.operator.commit(job.write([(1, "a")]).checkpoint().checkpoint_id)
        wait_until(lambda: db.rows(_WAITING, ("advisory",)))
        looking.set()
        wait_until(lambda: commit.done() or looks.count(None) >= 3)
        assert not commit.done()
        session_of(job).timeout_s = 2
        with relay.cut():
            holder.execute("SELECT pg_advisory_unlock(1)")
            assert isinstance(commit.exception(60), OutageError)
    looking.clear()
    job.restart()
    assert rows(db) == [(1, "a")]
