"""A spec by value: its functions, and the values that it read from outside itself at its first use.

cloudpickle does the work, so even plain `pickle` takes a lambda. The user's classes stay outside the
parcel and go with the caller's pickler, as the parameters that are their instances do. So the two still
match where they land.
"""

import io
import marshal
import pickle
from collections.abc import Callable, Iterator
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from gompute_py.api.specs import KernelSpec, Options
from gompute_py.core.spec import Spec, definition_of
from gompute_py.fingerprint.captures import CONTENTS, Captures
from gompute_py.fingerprint.code_digests import with_nested
from gompute_py.fingerprint.origins import is_foreign, is_ours, is_users
from gompute_py.fingerprint.reach import reach
from gompute_py.interop.pickle_by_name import address_of
from gompute_py.interop.tokens import DIGESTS, digest_of_spec
from gompute_py.ops.reduce import Reduce

_KEPT = "__doc__", "__module__", "__qualname__", "__signature__", "_options"


class _Snapshot(NamedTuple):
    variables: list[tuple[FunctionType, str, Any]]  # globals and closure values, with a reader of each
    attributes: list[tuple[object, str, Any]]
    unused: list[Spec]  # the specs that it calls, and that had no snapshot of their own
    digest: str  # for its token


def _snapshot(spec: KernelSpec, captures: Captures) -> _Snapshot:
    # Some methods of the same modules are met only in a translation.
    scopes = {id(value.__globals__) for value in captures.visited.values() if is_users(value)}
    reached = {
        id(f): f for f, _ in reach(spec, captures) or () if is_users(f) and id(f.__globals__) in scopes
    }
    met, found = list((captures.visited | reached).values()), captures.found
    variables, names = [], set(captures.names) | {"__call__"}
    for function in (value for value in met if is_users(value) and not is_ours(value)):
        code = function.__code__
        holders: dict[str, object] = {n: function.__globals__ for c in with_nested(code) for n in c.co_names}
        names |= holders.keys()
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        variables += [
            (function, name, found[id(holder), name][1])
            for name, holder in (*holders.items(), *cells)
            if (id(holder), name) in found
        ]
    attributes = [
        (owner, name, value)
        for (number, name), (owner, value) in found.items()
        if number in captures.visited and (name == CONTENTS or (name in names and _may_change(owner, value)))
    ]
    unused = [value for value in met if isinstance(value, Spec) and value not in captures.inner]
    return _Snapshot(variables, attributes, unused, digest_of_spec(spec))


def _may_change(owner: object, value: object) -> bool:
    """Whether an attribute is the user's data, where the rest is the same in every process."""
    if (
        is_ours(owner)
        or isinstance(owner, dict)
        or (isinstance(owner, type | ModuleType) and is_foreign(owner))
    ):
        return False
    return (
        not isinstance(owner, type) or isinstance(value, FunctionType) or not hasattr(type(value), "__get__")
    )


class _UnpickledCaptures(Captures):
    """Answers with the sender's values. It looks at no class until it is used, when all have arrived."""

    def __init__(self, spec: Spec, snapshot: _Snapshot) -> None:
        self._spec, self._unused = spec, snapshot.unused
        self._attributes = {(id(owner), name): (owner, value) for owner, name, value in snapshot.attributes}
        self._variables = {(function, name): value for function, name, value in snapshot.variables}
        # A method arrives with its class, as another object. Its name finds it, unless two have that name.
        self._by_name: dict[tuple[Any, ...], list[Any]] = {}
        for function, name, value in snapshot.variables:
            self._by_name.setdefault((function.__module__, function.__code__.co_qualname, name), []).append(
                value
            )

    def __getattr__(self, name: str) -> Any:
        if "found" in vars(self):
            raise AttributeError(name)
        super().__init__(self._spec)
        return getattr(self, name)

    def _visit(self, value: Any) -> None:
        if any(value is spec for spec in self._unused) and id(value) not in self.visited:
            self.visited[id(value)] = value
            self._pending.append(definition_of(value).function)
        super()._visit(value)

    def _sent(self, function: FunctionType, name: str) -> Iterator[Any]:
        if (function, name) in self._variables:
            yield self._variables[function, name]
        elif (
            len(values := self._by_name.get((function.__module__, function.__code__.co_qualname, name), []))
            == 1
        ):
            yield values[0]

    def global_value(self, function: FunctionType, name: str) -> Any:
        for value in self._sent(function, name):
            self.found.setdefault((id(function.__globals__), name), (function.__globals__, value))
        return super().global_value(function, name)

    def closure_value(self, function: FunctionType, name: str) -> Any:
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
        for value in self._sent(function, name):
            self.found.setdefault((id(cell), name), (cell, value))
        return super().closure_value(function, name)

    def _read_once(self, holder: object, name: str, read: Callable[[], Any]) -> Any:
        if (key := (id(holder), name)) in self._attributes:
            self.found.setdefault(key, self._attributes[key])
        return super()._read_once(holder, name, read)


def _standard_kind(constructor: str) -> type:
    """The class of `sum` and its like, which has no name to import."""
    return next(kind for kind in Reduce.__subclasses__() if kind.constructor == constructor)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Specs may refer to each other in a cycle, so each is a number until all have been written."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.specs: list[KernelSpec] = []
        self.classes: list[type] = []

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, KernelSpec) and not address_of(value):
            return _number(value, self.specs), type(value)
        if isinstance(value, type) and value.__base__ is Reduce:
            return value.constructor  # type: ignore[attr-defined]
        if isinstance(value, type) and not (is_foreign(value) or is_ours(value)):
            return _number(value, self.classes)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which errors show
            return marshal.loads, (marshal.dumps(value, 2),)
        try:
            return super().reducer_override(value)
        except NameError:  # Python 3.14 evaluates a function's annotations when cloudpickle reads them.
            return super().reducer_override(_with_string_annotations(value))


def _with_string_annotations(function: FunctionType) -> FunctionType:
    """Return a copy of a function, whose annotations may name what only a type checker imports."""
    annotationlib = import_module("annotationlib")
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    copy.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return copy


def _number(value: Any, values: list[Any]) -> int:
    if not any(value is other for other in values):
        values.append(value)
    return next(k for k, other in enumerate(values) if value is other)


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: bytes, classes: tuple[type, ...]) -> None:
        super().__init__(io.BytesIO(parcel))
        self.specs: list[KernelSpec] = []
        self._classes = classes

    def persistent_load(self, pid: Any) -> Any:
        if not isinstance(pid, tuple):
            return _standard_kind(pid) if isinstance(pid, str) else self._classes[pid]
        number, cls = pid
        if number == len(self.specs):
            self.specs.append(cls.__new__(cls))
        return self.specs[number]


def pack_spec(spec: KernelSpec) -> tuple[bytes, tuple[type, ...]]:
    packer = _Packer(file := io.BytesIO())
    packer.dump(spec)
    for each in packer.specs:  # the list grows
        definition = definition_of(each)
        options = Options(each.__name__, definition.block_size, definition.dtypes, {})
        arguments = (
            type(definition),
            definition_of(each).function,
            options,
            definition_of(each).recipe,
            definition_of(each).declaration,
        )
        extras = {name: vars(each)[name] for name in _KEPT if name in vars(each)}
        packer.dump((arguments, extras, _snapshot(each, definition.snapshot())))
    return file.getvalue(), tuple(packer.classes)


def unpack_spec(parcel: bytes, classes: tuple[type, ...]) -> KernelSpec:
    unpacker = _Unpacker(parcel, classes)
    root: KernelSpec = unpacker.load()
    states = [(spec, unpacker.load()) for spec in unpacker.specs]  # the list grows
    for spec, (arguments, extras, snapshot) in states:
        KernelSpec.__init__(spec, *arguments)
        vars(spec).update(extras)
        definition_of(spec).captures, definition_of(spec).scopes = _UnpickledCaptures(spec, snapshot), ()
        DIGESTS[definition_of(spec).captures] = snapshot.digest
    return root
