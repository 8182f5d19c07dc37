"""MySQL and MariaDB, with a row binlog, GTIDs and a time zone that is not UTC.

TAILRACE_TEST_MYSQL_BIN names the programs of another version of MySQL to test against.
"""

import os
import subprocess
import uuid
from abc import abstractmethod
from pathlib import Path

from tests.support.servers.install import from_conda_forge, from_debian
from tests.support.servers.ports import free_port
from tests.support.servers.server import Server

PASSWORD = "test-password"
SETTINGS = {
    "bind_address": "127.0.0.1",
    "skip_name_resolve": "ON",
    "socket": "server.sock",
    "server_id": 1,
    "log_bin": "binlog",
    "binlog_format": "ROW",
    "binlog_row_metadata": "FULL",
    "default_time_zone": "+05:30",
    "character_set_server": "utf8mb4",
    "max_allowed_packet": "256M",
    "performance_schema": "OFF",
    # Killing processes loses nothing that the kernel holds.
    "sync_binlog": 0,
    "innodb_flush_log_at_trx_commit": 2,
    "innodb_use_native_aio": "OFF",
    "innodb_doublewrite": "OFF",
}


class _Family(Server):
    own_settings = ()

    def __init__(self, folder, **settings):
        super().__init__(folder)
        self.port = free_port()
        self.settings = SETTINGS | dict(self.own_settings) | settings
        self._basics = ("--no-defaults", "--user=root", f"--datadir={folder / 'data'}")

    @abstractmethod
    def programs(self):
        """The server, the command that fills its empty folder, and their environment."""

    def launch(self):
        server, initialise, env = self.programs()
        if not (self.folder / "data").exists():
            self.spawn(*initialise, env=env)
            if self._processes.pop().wait():
                raise subprocess.SubprocessError(self.log.read_text()[-4000:])
        (self.folder / "init.sql").write_text(
            "SET sql_log_bin = 0;\n"
            f"CREATE USER IF NOT EXISTS test@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
            "GRANT ALL ON *.* TO test@'127.0.0.1' WITH GRANT OPTION;\n"
        )
        settings = self.settings | {"port": self.port, "init_file": self.folder / "init.sql"}
        flags = (f"--{name}={value}" for name, value in settings.items())
        self.spawn(server, *self._basics, *flags, env=env)

    def is_ready(self):
        import pymysql

        try:
            Database(self, "").run()
        except pymysql.OperationalError:
            return False
        return True

    def dsn(self, database="", user="test"):
        return f"mysql://{user}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{uuid.uuid4().hex[:12]}"
        Database(self, "").run(f"CREATE DATABASE {name}")
        return Database(self, name)


class MySQL(_Family):
    name = "mysql"
    packages = ("mysql-server",)
    own_settings = (("mysqlx", "OFF"), ("gtid_mode", "ON"), ("enforce_gtid_consistency", "ON"))

    @classmethod
    def install(cls):
        from_conda_forge(cls.home(), cls.packages)

    def programs(self):
        folder = os.environ.get("TAILRACE_TEST_MYSQL_BIN") or self.home() / "env/bin"
        server = Path(folder) / "mysqld"
        return server, (server, *self._basics, "--initialize-insecure"), {}


class MariaDB(_Family):
    name = "mariadb"
    packages = ("mariadb-server-core", "mariadb-client-core", "libaio1", "libnuma1", "liburing2")

    @classmethod
    def install(cls):
        from_debian(cls.home(), cls.packages)

    def programs(self):
        root = self.home() / "root"
        libraries = ":".join(map(str, root.glob("**/lib/*-linux-gnu")))
        base = f"--basedir={root / 'usr'}"
        self.settings["basedir"] = root / "usr"
        initialise = (root / "usr/bin/mariadb-install-db", *self._basics, base, "--skip-test-db")
        return root / "usr/sbin/mariadbd", initialise, {"LD_LIBRARY_PATH": libraries}


class Database:
    """Each call makes a connection of its own, so it outlives a restart of the server."""

    def __init__(self, server, name):
        self.server = server
        self.name = name
        self.dsn = server.dsn(name)

    def connect(self):
        import pymysql

        return pymysql.connect(
            host="127.0.0.1",
            port=self.server.port,
            user="test",
            password=PASSWORD,
            database=self.name or None,
            autocommit=True,
            client_flag=pymysql.constants.CLIENT.MULTI_STATEMENTS,
        )

    def run(self, *statements):
        """On one connection. Each may hold several commands."""
        with self.connect() as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
                while cursor.nextset():
                    pass

    def rows(self, query):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return list(cursor.fetchall())

    def value(self, query):
        return self.rows(query)[0][0]


def series(count):
    """A table `n` of the numbers from 0, for a FROM clause."""
    digits = " UNION ALL ".join(f"SELECT {digit} d" for digit in range(10))
    places = range(len(str(count - 1)))
    total = " + ".join(f"d{place}.d * {10**place}" for place in places)
    tables = ", ".join(f"({digits}) d{place}" for place in places)
    return f"(SELECT {total} n FROM {tables} WHERE {total} < {count}) n"
