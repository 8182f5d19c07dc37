"""Where a PostgreSQL database is. Needs no driver until one is made.

Invariant: neither `location` nor any error repeats the password, and a secret stays a reference.
"""

from contextlib import suppress
from importlib.util import find_spec

from tailrace_core.errors import JobBuildError
from tailrace_core.secret import Secret, reveal


class Dsn:
    def __init__(self, text: str | Secret) -> None:
        if find_spec("psycopg") is None:
            raise JobBuildError(
                "PostgreSQL needs a driver. In Tailrace's clone: pip install '.[postgres]'"
            )
        self._text = self.location = str(text)
        parts: dict[str, str] = {}
        if not self._text.startswith("${"):
            parts = _parse(self._text)
            host, port, database = _address(parts)
            host = host or parts.get("hostaddr") or parts.get("service", "")
            database = database or parts.get("service") or parts.get("user", "")
            self.location = f"postgresql://{host}{':' if port else ''}{port}/{database}"
        self.session = (self.location, *map(parts.get, ("hostaddr", "service", "user", "options")))
        """Equal for two strings only if a statement means the same on either's connection."""

    def parameters(self) -> dict[str, str]:
        """For libpq, with secrets revealed."""
        parts = _parse(reveal(self._text))
        return parts | ({"password": reveal(parts["password"])} if "password" in parts else {})

    def __repr__(self) -> str:
        return self.location


def _address(parts: dict[str, str]) -> list[str]:
    return [parts.get(name, "") for name in ("host", "port", "dbname")]


def _parse(text: str) -> dict[str, str]:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    # libpq's reason for a refusal quotes the text.
    with suppress(ProgrammingError):
        parts = {name: str(value) for name, value in conninfo_to_dict(text).items()}
        host, port, database = _address(parts)
        # An unescaped @ or / in a password puts the rest of it into one of these.
        spilt = "@" in (host + database)[1:] and "://" in text and "%40" not in text
        if not spilt and not port.strip("0123456789,"):
            return parts
    raise JobBuildError(
        'The connection string must look like "postgresql://user:password@host:5432/db" '
        'or "host=... dbname=...". In a URL, write @ as %40, / as %2F and % as %25.'
    )
