"""Raw memory access for the scanning kernels, where an address is an int64.

Invariant: nothing here checks bounds. Every scan ends at a line break, and every buffer has
`lines.PADDING` spare bytes, which covers the widest load past one.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that only kernels call. It is compiled and cached as a part of them."""
    compiled: Any = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    # Numba would compile it anew for each constant that it is given.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda given, named: resolve([*map(types.unliteral, given)], named)
    return cast(Function, compiled)


def _primitive(arguments: int) -> Callable[[Any], Callable[..., int]]:
    """Make a function that emits LLVM code callable from kernels, with int64 in and out."""

    def wrap(emit: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return _WORD(0) if result is None else result

        typed = types.int64(*[types.int64] * arguments), generate
        by_count = {
            1: lambda context, a: typed,
            2: lambda context, a, b: typed,
            3: lambda context, a, b, c: typed,
        }
        return intrinsic(by_count[arguments])

    return wrap


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@_primitive(1)
def load_byte(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(_pointer(builder, address, _BYTE)), _WORD)


@_primitive(1)
def load_word(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address, _WORD), align=1)


@_primitive(2)
def store_byte(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, _BYTE), _pointer(builder, address, _BYTE))


@_primitive(2)
def store_word(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, _WORD), align=1)


@_primitive(3)
def move_bytes(builder: Any, target: Any, source: Any, length: Any) -> None:
    ends = _pointer(builder, target, _BYTE), _pointer(builder, source, _BYTE)
    cgutils.raw_memmove(builder, *ends, length, 1)


@_primitive(1)
def trailing_zeros(builder: Any, value: Any) -> Any:
    """64 for zero."""
    return builder.cttz(value, ir.IntType(1)(0))


def _lanes_where(builder: Any, test: str, address: Any, byte: Any) -> Any:
    vector, index = ir.VectorType(_BYTE, LANES), ir.IntType(32)
    first = builder.insert_element(vector(None), builder.trunc(byte, _BYTE), index(0))
    repeated = builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))
    loaded = builder.load(_pointer(builder, address, vector), align=1)
    hits = builder.icmp_unsigned(test, loaded, repeated)
    return builder.zext(builder.bitcast(hits, ir.IntType(LANES)), _WORD)


@_primitive(2)
def lanes_equal(builder: Any, address: Any, byte: Any) -> Any:
    """One bit for each of the next `LANES` bytes, set where it equals `byte`."""
    return _lanes_where(builder, "==", address, byte)


@_primitive(2)
def lanes_below(builder: Any, address: Any, byte: Any) -> Any:
    return _lanes_where(builder, "<", address, byte)


@_primitive(2)
def lanes_differing(builder: Any, left: Any, right: Any) -> Any:
    vector = ir.VectorType(_BYTE, LANES)
    sides = [builder.load(_pointer(builder, side, vector), align=1) for side in (left, right)]
    return builder.zext(
        builder.bitcast(builder.icmp_unsigned("!=", *sides), ir.IntType(LANES)), _WORD
    )
