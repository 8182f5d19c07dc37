"""The user's Tailrace folder, and the cluster token that is kept in it.

Invariant: a token file is used only if no other user can read it.
"""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from tailrace_core.errors import ClusterError, ConfigError


def tailrace_home() -> Path:
    return Path(os.environ.get("TAILRACE_HOME") or "~/.tailrace").expanduser().absolute()


def environments_folder() -> Path:
    """Where the requirements of jobs are installed."""
    return tailrace_home() / "environments"


def cluster_token(create: bool = False) -> str:
    """Return TAILRACE_TOKEN, or else the token in the owner's file, made first if `create`."""
    if token := os.environ.get("TAILRACE_TOKEN", "").strip():
        return _checked(token, "TAILRACE_TOKEN")
    path = tailrace_home() / "token"
    try:
        if create and not path.exists():
            _create_token_file(path)
        if path.stat().st_mode & 0o077:
            raise ConfigError(
                f"Other users can read the cluster token, which lets them run code as you. "
                f"Run: chmod 600 {path}"
            )
        return _checked(path.read_text(errors="replace").strip(), str(path))
    except OSError as error:
        raise ClusterError(
            f"There is no cluster token at {path} ({error.strerror}). Start a cluster here with "
            "`tailrace cluster start`, set TAILRACE_TOKEN to the token of your cluster, or set "
            "TAILRACE_HOME to a folder that you can write."
        ) from None


def _create_token_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The draft is owner-only from the start. A link never replaces a file, so of several
    # processes that start together one wins, and none reads a half-written token.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token") as draft:
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _checked(token: str, source: str) -> str:
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"The cluster token in {source} must be one line of printable ASCII.")
    return token
