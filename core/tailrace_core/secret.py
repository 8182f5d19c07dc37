"""References to secrets, which travel with a job in place of their values.

Invariant: a Secret never holds its value, so it is safe to pickle, store and print; and every
value that this process has looked up is taken out of the text that passes through `hide`.
"""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from tailrace_core.errors import ConfigError

HIDDEN = "******"
_SPELLING = re.compile(r"\$\{(env|file):(.+)\}")

_revealed: set[str] = set()


@dataclass(frozen=True)
class Secret:
    """Where a secret is kept on the machine that needs it. Make one with `env` or `file`."""

    kind: str
    name: str

    @classmethod
    def env(cls, name: str) -> Secret:
        """The value of an environment variable. In settings: `${env:NAME}`."""
        return cls("env", name)

    @classmethod
    def file(cls, path: str | os.PathLike[str]) -> Secret:
        """The text of a file, less its final line break. In settings: `${file:PATH}`."""
        return cls("file", os.fspath(path))

    def __str__(self) -> str:
        return f"${{{self.kind}:{self.name}}}"

    def reveal(self) -> str:
        """Look it up now, in this process. Call it where the value is used, and keep no copy."""
        try:
            if self.kind == "env":
                value = os.environ[self.name]
            else:
                value = Path(self.name).read_text().rstrip("\r\n")
        except KeyError:
            raise self._missing("the variable is not set") from None
        except OSError as error:
            raise self._missing(str(error.strerror)) from None
        except UnicodeError:
            raise self._missing("the file is not text") from None
        if not value:
            raise self._missing("it is empty")
        _revealed.add(value)
        return value

    def _missing(self, reason: str) -> ConfigError:
        return ConfigError(
            f"Process {os.getpid()} on {socket.gethostname()} cannot read the secret {self}: "
            f"{reason}. Provide it wherever it is used, which includes every TaskManager."
        )


def is_reference(text: str) -> bool:
    return _SPELLING.fullmatch(text) is not None


def reveal(value: str | Secret) -> str:
    """The value of a Secret, or of text that is wholly a reference. Other text is itself."""
    if isinstance(value, str):
        found = _SPELLING.fullmatch(value)
        return Secret(found[1], found[2]).reveal() if found else value
    return value.reveal()


def hide(text: str) -> str:
    for value in sorted(_revealed, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text
