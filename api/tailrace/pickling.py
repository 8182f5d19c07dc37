"""Pickle a job's own functions and classes by value, where cloudpickle alone would not do.

Invariant: annotations arrive as they were written, and one that names something undefined, such
as an import under `TYPE_CHECKING`, stops nothing.
"""

import dis
import io
import marshal
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterator
from functools import _lru_cache_wrapper, lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, TypeAliasType

import cloudpickle


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the classes and functions that a slot cannot import, so that state can name them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[Any] = []
        self.imports: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ForwardRef):
            # Without its scope, which holds every global of the script.
            return partial(ForwardRef, module=obj.__forward_module__), (obj.__forward_arg__,)
        # These two would be looked up by name, and a slot has no script to look in.
        if isinstance(obj, TypeAliasType) and obj.__module__ == "__main__":
            return _make_alias, (obj.__name__, obj.evaluate_value)
        if isinstance(obj, _lru_cache_wrapper) and obj.__module__ == "__main__":
            return _make_cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, FunctionType):
            reduced = self._reduce_function(obj)
        elif isinstance(obj, type):
            reduced = self._reduce_class(obj)
        else:
            return super().reducer_override(obj)
        by_value = reduced is not NotImplemented
        if by_value and obj.__module__ != "builtins" and obj.__name__ != "<lambda>":
            self.classes.append(obj)
        return reduced

    def _reduce_function(self, function: FunctionType) -> Any:
        if function.__module__ == "__main__":
            self.imports.update(_certain_imports(function.__code__))
        try:
            return super().reducer_override(function)
        except NameError, AttributeError:
            # cloudpickle evaluates the annotations. Setting `__annotate__` makes them lazy again.
            annotate = function.__annotate__
            function.__annotations__ = get_annotations(function, format=Format.FORWARDREF)
            try:
                return super().reducer_override(function)
            finally:
                function.__annotate__ = annotate

    def _reduce_class(self, kind: type) -> Any:
        reduced = super().reducer_override(kind)
        match reduced:
            # cloudpickle drops annotations that were never evaluated, and a TypedDict's keys too.
            case (_, _, (dict(), _), *_):
                if annotations := get_annotations(kind, format=Format.FORWARDREF):
                    reduced[2][0]["__annotations__"] = annotations
        return reduced


def _make_alias(name: str, evaluate: Callable[[Format], Any]) -> Any:
    """Only the statement makes one that is lazy, as a recursive or undefined value needs."""
    scope = {"__name__": "__main__", "_value": partial(evaluate, Format.VALUE)}
    exec(f"type {name} = _value()", scope)
    return scope[name]


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _certain_imports(code: CodeType) -> Iterator[str]:
    """The packages that a function imports before its first call, branch or `try`."""
    bytecode = dis.Bytecode(code)
    guarded = [entry.start for entry in bytecode.exception_entries]  # type: ignore[attr-defined]
    for step in bytecode:
        if step.opcode in dis.hasjump or "CALL" in step.opname or step.offset in guarded:
            return
        if step.opname == "IMPORT_NAME" and step.argval:
            yield step.argval.partition(".")[0]
