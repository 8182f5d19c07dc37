"""Check the arguments that several connectors take, as the job is built."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from tailrace_core.errors import JobBuildError
from tailrace_core.units import Duration, parse_duration_ms
from tailrace_operators.sink import Sink


def to_schema(schema: Mapping[str, Any]) -> pl.Schema:
    try:
        return pl.DataFrame(schema=dict(schema)).schema
    except (TypeError, ValueError) as error:
        raise JobBuildError(
            f"schema= takes names and Polars types, such as {{'id': pl.Int64}}: {error}"
        ) from None


def check_rejects(rejects: Sink | None, example: str) -> None:
    if rejects is not None and not isinstance(rejects, Sink):
        raise JobBuildError(f"rejects= takes a sink, such as {example}.")


def null_spellings(null_values: str | Sequence[str] | None) -> tuple[str, ...] | None:
    spellings = [null_values] if isinstance(null_values, str) else null_values
    return None if spellings is None else tuple(map(str, spellings))


def parse_timeout_s(timeout: Duration) -> float:
    if (seconds := parse_duration_ms(timeout) / 1000) < 1:
        raise JobBuildError(f'timeout must be at least "1s", not {timeout!r}.')
    return seconds
