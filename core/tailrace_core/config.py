"""A checked, immutable set of settings.

Invariant: every value was parsed when the Config was made, so reading one fails only for a
reference to a secret that is missing, and no secret appears in its repr or in an error.
"""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, Literal, cast

from tailrace_core import options
from tailrace_core.errors import ConfigError
from tailrace_core.options import Option
from tailrace_core.secret import HIDDEN, hide, is_reference, reveal
from tailrace_core.units import parse_duration_ms

Backend = Literal["memory", "filesystem", "rocksdb"]

_URL_PASSWORD = re.compile(r"://[^/@:]*:[^@]*@")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BY_KEY = {key: option for option in options.ALL for key in (option.key, *option.aliases)}


class Config:
    """Settings, flat or nested, in either of Flink's spellings. None or "" leaves one unset."""

    def __init__(self, mapping: Mapping[str, object] | None = None) -> None:
        self._texts: dict[str, str] = {}
        self._values: dict[str, object] = {}
        self._ignored: tuple[str, ...] = ()
        for key, value in _flatten(mapping or {}):
            if key in _BY_KEY:
                self._set(key, value)
            else:
                _check_ignorable(key)
                self._ignored += (key,)
        self._check_availability()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Config:
        import yaml

        try:
            with open(path, "rb") as file:
                text = file.read()
            # A few lines of lists that repeat each other would stand for billions of values.
            for event in yaml.parse(text):
                if isinstance(event, yaml.CollectionStartEvent) and event.anchor:
                    raise ConfigError(f"{path} has an anchor on a list or mapping. Write it out.")
            # BaseLoader keeps values as text. YAML's own typing reads `off` as False and
            # changes a key such as 0123.
            content = yaml.load(text, yaml.BaseLoader) or {}
        except OSError as error:
            raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
        except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
            # PyYAML's message quotes the file, which may hold a secret.
            mark = getattr(error, "problem_mark", None)
            place = f", line {mark.line + 1}," if mark else ""
            raise ConfigError(
                f"{path}{place} is not valid YAML. Write each setting as `key: value`, "
                "and quote a value that starts with a symbol or holds `: `."
            ) from None
        if not isinstance(content, dict):
            raise ConfigError(f"{path} holds no settings. Write each one as `key: value`.")
        try:
            return cls(content)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    def __getitem__[T](self, option: Option[T]) -> T:
        value = self._values.get(option.key, option.default)
        return cast(T, reveal(value) if option.secret and isinstance(value, str) else value)

    def __contains__(self, option: Option[object]) -> bool:
        return option.key in self._values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self._values == other._values

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return f"Config({self.shown()})"

    @property
    def backend(self) -> Backend:
        name = self[options.STATE_BACKEND]
        if name == "hashmap":
            has_folder = options.CHECKPOINTS_DIR in self or self.highly_available
            return "filesystem" if has_folder else "memory"
        return cast(Backend, name)

    @property
    def highly_available(self) -> bool:
        return self[options.HIGH_AVAILABILITY] != "none"

    @property
    def heartbeat_interval_ms(self) -> int:
        """The interval, shortened where needed so that one late beat never ends a worker."""
        return max(1, min(self[options.HEARTBEAT_INTERVAL], self[options.HEARTBEAT_TIMEOUT] // 4))

    @property
    def ignored(self) -> tuple[str, ...]:
        """The Flink keys that were given and have no effect here."""
        return self._ignored

    def merged(self, stronger: Config) -> Config:
        result = Config(self._texts | stronger._texts)
        result._ignored = tuple(dict.fromkeys(self._ignored + stronger._ignored))
        return result

    def to_wire(self) -> dict[str, str]:
        """What was set, secrets included, in a form that `Config` reads back."""
        return dict(self._texts)

    def shown(self) -> dict[str, str]:
        """What was set, less secrets and any password in a URL."""
        return {
            key: HIDDEN if _BY_KEY[key].secret else _URL_PASSWORD.sub(f"://{HIDDEN}@", text)
            for key, text in self._texts.items()
        }

    def redact(self, text: str) -> str:
        """Return `text` without any secret that these settings hold."""
        secrets = [secret for key, secret in self._texts.items() if _BY_KEY[key].secret]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text if is_reference(secret) else text.replace(secret, HIDDEN)
        return hide(text)

    def _set(self, key: str, value: object) -> None:
        option = _BY_KEY[key]
        try:
            text = _as_text(value)
            if not text:
                return
            if _NOT_TEXT.search(text):
                raise ConfigError("it holds a zero character, or is not UTF-8.")
            if is_reference(text) and not option.secret:
                raise ConfigError("only access keys can be references to secrets.")
            parsed = option.parse(text)
        except ConfigError as error:
            raise ConfigError(f"Cannot use the setting {key}: {error}") from None
        if self._values.setdefault(option.key, parsed) != parsed:
            names = " and ".join((option.key, *option.aliases))
            raise ConfigError(
                f"{key} is set twice with different values ({names} are one setting). Keep one."
            )
        self._texts[option.key] = text

    def _check_availability(self) -> None:
        if self.highly_available and self.backend == "memory":
            raise ConfigError(
                "The memory backend keeps checkpoints inside the JobManager, so it cannot be "
                "highly available. Set state.backend to rocksdb or filesystem."
            )


def _flatten(mapping: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_text(value: object) -> str:
    match value:
        case None:
            return ""
        case timedelta():
            return f"{parse_duration_ms(value)}ms"
        case list() | tuple():
            return ",".join(map(_as_text, value))
        case _:
            return str(value).strip()


def _check_ignorable(key: str) -> None:
    from difflib import get_close_matches

    from tailrace_core.ignored_keys import has_no_effect

    if has_no_effect(key):
        return
    # A line such as `s3.secret-key=abc: x` puts a value into the key.
    name = key.replace("=", ":").replace(" ", ":").partition(":")[0]
    close = get_close_matches(name, _BY_KEY, n=1)
    cure = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists the settings."
    raise ConfigError(f"There is no setting {name}{'...' if name != key else '.'} {cure}")
