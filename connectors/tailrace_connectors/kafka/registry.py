"""Talk to a schema registry through Confluent's HTTP API.

Invariant: no message repeats the credentials, and only a schema that is known to be absent counts
against a record. A registry that does not answer is an outage.
"""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from tailrace_core.errors import JobBuildError, OutageError, TailraceError
from tailrace_core.secret import reveal

_TIMEOUT_S = 10
_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"
_NO_SUBJECT, _NO_SCHEMA = 40401, 40403
_SETTINGS = (
    "url",
    "basic.auth.user.info",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
)


class Registry:
    """Schemas come back as JSON values, after those that they refer to."""

    def __init__(self, settings: object) -> None:
        if find_spec("fastavro") is None:
            raise JobBuildError("Avro needs a library. In Tailrace's clone: pip install '.[kafka]'")
        given = dict(settings) if isinstance(settings, Mapping) else {"url": settings}
        url = urlsplit(str(given.get("url")))
        credentials, _, host = url.netloc.rpartition("@")
        plain = "@" not in url.path + url.query + url.fragment
        if url.scheme not in ("http", "https") or not plain or not given.keys() <= set(_SETTINGS):
            raise JobBuildError(
                'schema_registry= takes a URL such as "https://user:password@host:8081", with '
                f"special characters %-encoded, or a dict with keys of {list(_SETTINGS)}."
            )
        self.url = f"{url.scheme}://{host}{url.path.rstrip('/')}"
        self._user_info: Any = given.get("basic.auth.user.info") or unquote(credentials)
        certificate = given.get("ssl.certificate.location")
        self._options: dict[str, Any] = {
            "verify": given.get("ssl.ca.location", True),
            "cert": certificate and (certificate, given.get("ssl.key.location")),
        }

    def __repr__(self) -> str:
        return self.url

    def latest(self, subject: str) -> list[Any]:
        found = self._call(_versions(subject) + "/latest", absent=_NO_SUBJECT)
        if found is None or not _is_avro(found):
            raise JobBuildError(
                f"The registry at {self.url} has no Avro schema under the subject {subject!r}. "
                "Register one, or name another with subject=."
            )
        return self._with_references(found, set())

    def by_id(self, schema_id: int) -> list[Any] | None:
        found = self._call(f"/schemas/ids/{schema_id}", absent=_NO_SCHEMA)
        return self._with_references(found, set()) if found and _is_avro(found) else None

    def register(self, subject: str, schema: Any) -> int:
        """The schema's id, which is the same each time."""
        return int(self._call(_versions(subject), {"schema": json.dumps(schema)})["id"])

    def _with_references(self, found: Any, seen: set[str]) -> list[Any]:
        schemas = []
        for reference in found.get("references") or ():
            if reference["name"] not in seen:
                seen.add(reference["name"])
                other = self._call(f"{_versions(reference['subject'])}/{reference['version']}")
                schemas += self._with_references(other, seen)
        return [*schemas, json.loads(found["schema"])]

    def _call(self, path: str, body: Any = None, absent: int | None = None) -> Any:
        """None if the answer is the error `absent`."""
        import requests  # Slow to import, and only Avro needs it.

        user, _, password = reveal(self._user_info).partition(":")
        try:
            response = requests.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                auth=(user, password) if user else None,
                headers={"Accept": _CONTENT_TYPE, "Content-Type": _CONTENT_TYPE},
                timeout=_TIMEOUT_S,
                **self._options,
            )
        except OSError as error:
            raise OutageError(f"Cannot reach the registry at {self.url}: {error}") from None
        said = f"The registry at {self.url} answered {path} with {response.status_code}"
        if response.status_code >= 500 or response.status_code in (408, 429):
            raise OutageError(said)
        try:
            answer = dict(response.json())
        except TypeError, ValueError:
            raise TailraceError(f"{said}, not in JSON. Check schema_registry=.") from None
        if response.ok:
            return answer
        if absent and answer.get("error_code") == absent:
            return None
        cure = (
            "Keep the columns that the subject has, or name another with subject="
            if response.status_code == 409
            else "Check the address and credentials in schema_registry="
        )
        raise TailraceError(f"{said}: {answer.get('message')}. {cure}.")


def _versions(subject: str) -> str:
    return f"/subjects/{quote(subject, safe='')}/versions"


def _is_avro(found: Mapping[str, Any]) -> bool:
    return bool(found.get("schemaType", "AVRO") == "AVRO")
