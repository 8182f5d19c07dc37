"""A job while it is being built: nodes that know what their rows look like."""

from dataclasses import dataclass, field
from itertools import count

import polars as pl

from tailrace_core.user_frames import call_site
from tailrace_operators.operator import Operator
from tailrace_operators.plan import Routing


@dataclass(frozen=True)
class Shape:
    """What is known about a stream before it runs."""

    schema: pl.Schema
    bounded: bool
    time: pl.DataType | None = None
    """How event time is shown: Int64 (milliseconds) or a Datetime. None: the stream has none."""
    updating: bool = False


@dataclass(frozen=True)
class Edge:
    node: Node
    routing: Routing = Routing.FORWARD
    key: tuple[str, ...] = ()
    aside: bool = False
    holds_watermark: bool = True


@dataclass(eq=False)
class Node:
    kind: str
    """The API's word for the step, such as "window". Part of its generated id."""
    operator: Operator
    inputs: tuple[Edge, ...]
    state_signature: str = ""
    """Readable text that is equal exactly when stored state fits. Empty: it keeps none."""
    location: str = ""
    pinned_id: str | None = None
    dependants: list[Node] = field(default_factory=list)
    """Sinks that run whenever this does, such as a source's rejects."""
    site: str = field(default_factory=call_site)
    serial: int = field(default_factory=count().__next__)
