"""Where a MySQL or MariaDB server is, and how to log in.

Invariant: a secret is looked up for each connection and never kept; no error repeats a password.
"""

import re
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qsl, unquote

from tailrace_core.errors import JobBuildError
from tailrace_core.secret import Secret, reveal

_URL = re.compile(
    r"(?:mysql|mariadb)://(?P<user>[^:/]+)(?::(?P<password>.*))?@(?P<host>[\w.-]+|\[[\w:.]+\])"
    r"(?::(?P<port>\d{1,5}))?(?:/(?P<database>[^?]*))?(?:\?(?P<options>.*))?"
)
_FILES = {"ssl-ca": "ca", "ssl-cert": "cert", "ssl-key": "key"}
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")


class Dsn:
    def __init__(self, given: str | Secret) -> None:
        if find_spec("pymysql") is None:
            raise JobBuildError("MySQL needs a driver. In Tailrace's clone: pip install '.[mysql]'")
        self._given = given
        url = self._parse()
        _tls_arguments(url["options"])
        self.database = unquote(url["database"])
        self.location = f"mysql://{url['host']}:{url['port'] or 3306}"

    def __repr__(self) -> str:
        return self.location

    def arguments(self) -> dict[str, Any]:
        """For the driver's `connect`."""
        url = self._parse()
        return {
            "host": url["host"].strip("[]"),
            "port": int(url["port"] or 3306),
            "user": unquote(url["user"]),
            "password": reveal(unquote(url["password"])).encode(),
            **_tls_arguments(url["options"]),
        }

    def _parse(self) -> dict[str, str]:
        given = self._given
        url = _URL.fullmatch(reveal(given)) if isinstance(given, str | Secret) else None
        if url is None or int(url["port"] or 0) > 65535:
            raise JobBuildError(
                'The connection string must look like "mysql://user:password@host:3306/db". '
                "In the password, write % as %25."
            )
        return url.groupdict("")


def _tls_arguments(query: str) -> dict[str, Any]:
    options = dict(parse_qsl(query, keep_blank_values=True))
    implied = "VERIFY_IDENTITY" if "ssl-ca" in options else "REQUIRED" if options else "PREFERRED"
    mode = options.pop("ssl-mode", implied).upper()
    if mode not in _MODES or options.keys() - _FILES.keys():
        raise JobBuildError(
            f"The connection string's options are {', '.join(_FILES)} and ssl-mode, which is one "
            f"of {', '.join(_MODES)}."
        )
    if mode in ("DISABLED", "PREFERRED"):
        return {"ssl_disabled": mode == "DISABLED"}
    checks = {"verify_mode": mode != "REQUIRED", "check_hostname": mode == "VERIFY_IDENTITY"}
    if checks["verify_mode"] and "ssl-ca" not in options:
        raise JobBuildError(f"ssl-mode={mode} needs ssl-ca=FILE in the connection string.")
    return {"ssl": {_FILES[name]: path for name, path in options.items()} | checks}
