"""Protobuf messages as plain values, for JSON."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from google.protobuf.message import Message


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def plain(message: Message) -> dict[str, Any]:
    """Every field, None if unset. Protobuf's own JSON would quote each 64-bit number."""

    fields: dict[str, Any] = {}
    for name, may_be_unset, convert in _fields(message.DESCRIPTOR):
        if may_be_unset and not message.HasField(name):
            fields[name] = None
        else:
            value = getattr(message, name)
            fields[name] = convert(value) if convert else value
    return fields


@cache
def _fields(descriptor: Any) -> list[tuple[str, bool, Callable[[Any], Any] | None]]:
    return [(field.name, field.has_presence, _converter(field)) for field in descriptor.fields]


def _converter(field: Any) -> Callable[[Any], Any] | None:
    if is_map(field):
        return lambda values: dict(sorted(values.items()))
    one: Callable[[Any], Any] | None = plain if field.message_type else None
    if field.enum_type:
        one = {value.number: value.name for value in field.enum_type.values}.get
    if field.is_repeated:
        return lambda values: list(map(one, values) if one else values)
    return one
