"""Say which column types can be keys. Light enough for the process that builds a job."""

from typing import Any

import polars as pl


def key_type_error(dtype: Any) -> str | None:
    """Why a column of this type cannot be a key, or None if it can."""
    if isinstance(dtype, pl.List | pl.Array):
        return key_type_error(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return next(filter(None, (key_type_error(field.dtype) for field in dtype.fields)), None)
    plain = (pl.String, pl.Binary, pl.Boolean, pl.Null, pl.Categorical, pl.Enum)
    if dtype.is_numeric() or dtype.is_temporal() or dtype.base_type() in plain:
        return None
    return f"values of type {dtype} have no stable bytes; convert them to a string or a number"
