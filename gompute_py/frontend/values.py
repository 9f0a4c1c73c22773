"""What a variable can hold while a kernel is being compiled.

A number is a `Scalar`, an `Argument`, or a plain Python number, which is a weak constant. Anything
not listed here, such as a module or a function, is known at compile time and stands for itself.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import WrapperDescriptorType
from typing import Any, TypeAlias

from gompute_py.core.dtypes import U64, WEAK_INT, WEAK_TYPES, ScalarType, promote
from gompute_py.core.grid import Dim3
from gompute_py.core.overrides import CONVERSION_METHODS, overridden_names
from gompute_py.core.tables import Array
from gompute_py.ir.program import Node, Op

Value: TypeAlias = Any

_SHOWN_ITEMS = 16
_TUPLE_FIELD = type(inspect.getattr_static(Dim3, "x"))


class Refusal(Exception):
    """The kernel does something unsupported. The interpreter adds the file and line."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class PythonError(Refusal):
    """Plain Python would raise this class of exception here for every element, so an `except` can take it."""

    def __init__(self, cls: type[Exception], message: str) -> None:
        super().__init__(message)
        self.cls = cls


class Undefined(Refusal):
    """NumPy has no loop for the types of these operands."""


class Unavailable(Refusal):
    """A function or a construct is not available, whatever its operands are."""


@dataclass(frozen=True, slots=True)
class Scalar:
    """A number in registers: one node, or two for a complex number."""

    type: ScalarType
    parts: tuple[Node, ...]

    @property
    def node(self) -> Node:
        (node,) = self.parts
        return node


@dataclass(frozen=True, slots=True)
class Argument:
    """A Python number from the caller. It becomes a slot of each type that it meets."""

    type: ScalarType
    leaf: int


@dataclass(frozen=True, slots=True, eq=False)
class Struct:
    """A tuple, a named tuple, a dataclass, a range, or an enum member with its code as the one item."""

    cls: type
    items: tuple[Value, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    """A function with some arguments bound, as in a method or a `functools.partial`."""

    function: Value
    args: tuple[Value, ...]
    keywords: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Subclassed:
    """A number from outside whose class redefines some operators. Any other use gets the plain number."""

    cls: type
    number: Value


class WritableArray:
    """The class of a `Struct` that is an array which a raw kernel took by position."""


class SharedArray:
    """The class of a `Struct` that is an array in a block's shared memory."""


ARRAY_NAMES: dict[type, str] = {
    Array: "g.Array",
    WritableArray: "writable g.Array",
    SharedArray: "shared array",
}


class Kind:
    """The class of a `Struct` that stands for a container, whose rules are this class's methods.

    Each method takes the builder first. Those that a kind does not override refuse.
    """

    python_type: type
    noun: str
    # A kind whose extents and addresses are numbers of the kernel's. It decides how it meets other kinds.
    is_whole = False
    mismatch = ""  # the reason why two of them cannot be one variable, if a general one would not help

    @classmethod
    def items(cls, b: Any, value: Struct) -> tuple[Value, ...]:
        """Return what a loop over it yields. An item that may yet change is `Live`."""
        raise Refusal(f"a kernel cannot loop over {cls.noun}. Loop over a range, a list or a tuple.")

    @classmethod
    def item(cls, b: Any, value: Struct, index: Value) -> Value:
        raise Refusal(f"a kernel cannot index {cls.noun}. Make a list of it first.")

    @classmethod
    def store(cls, b: Any, value: Struct, index: Value, item: Value) -> None:
        raise Refusal(f"a kernel cannot assign to an item of {cls.noun}. Make a list of it first.")

    @classmethod
    def attribute(cls, b: Any, value: Struct, name: str) -> Value:
        error = Refusal if hasattr(cls.python_type, name) else partial(PythonError, AttributeError)
        raise error(f"{cls.noun} has no '{name}' in kernels. Index it, or loop over it.")

    @classmethod
    def operate(cls, b: Any, function: Callable[..., Any], operands: tuple[Value, ...]) -> Value:
        """Apply a function of the `operator` module, or return None if it does not take these operands."""
        return None

    @classmethod
    def truth(cls, b: Any, value: Struct) -> Value:
        return bool(cls.items(b, value))

    @classmethod
    def mapped(
        cls, b: Any, function: "Elementwise", operands: Sequence[Value], others: Sequence[Value] = ()
    ) -> Value:
        """Apply a function to each item of the operands, of which at least one is of this kind."""
        raise Refusal(f"a map takes numbers or arrays, and got {cls.noun}. Call it on each item.")

    @classmethod
    def element(cls, b: Any, value: Struct, positions: Sequence[Node]) -> Value:
        """Return the item of a whole array at positions that are in bounds."""
        raise NotImplementedError

    @classmethod
    def view(cls, b: Any, value: Struct, selection: Any) -> Struct:
        """Return the part of a whole array that a `slicing.Selection` names."""
        raise NotImplementedError

    @classmethod
    def agreed(cls, b: Any, values: Sequence[Struct]) -> Sequence[Struct]:
        """Return the values that one variable holds on several paths, in a form that can be joined."""
        return values


# Takes the builder, an item of each operand, and the values that are the same for all items.
Elementwise: TypeAlias = Callable[[Any, Sequence[Value], Sequence[Value]], Value]


@dataclass(frozen=True, slots=True)
class Live:
    """An item of a list, a dict or an array that is read only when a loop comes to it, as it is in Python."""

    storage: Value
    position: Value
    size: int  # which the storage must still have
    read: Callable[..., Value]  # takes the builder, the storage and the position


@dataclass(frozen=True, slots=True)
class Constant:
    """A value that paths must agree on, and that never becomes a variable, as a dict's key is."""

    value: Any


class Text:
    """The class of a `Struct` that is a string with a computed number in it. Only a message can use it."""


@dataclass(frozen=True, slots=True, eq=False)
class Unusable:
    """A variable that cannot be read. `reason` has `{name}` where the variable's name goes."""

    reason: str
    after_loop: Value = None  # its value once the enclosing loop has run to its end


UNASSIGNED = Unusable(
    "{name} may be unassigned here. Give it a value before the branch or the loop that sets it."
)


NOTHING = Struct(tuple, ())


def struct(cls: type, items: tuple[Value, ...], user_method: Callable[[type, str], object]) -> Struct:
    """Return an instance of a user's class, which may not redefine how it is indexed or tested."""
    for name in ("__getitem__", "__len__", "__iter__", "__contains__", "__bool__", "__getattribute__"):
        if user_method(cls, name) or _is_redefined(cls, name):
            raise Refusal(f"{cls.__name__} defines {name}, which kernels do not call. Give it a plain name.")
    if issubclass(cls, tuple):
        for name in getattr(cls, "_fields", ()):
            if type(inspect.getattr_static(cls, name, None)) is not _TUPLE_FIELD:
                raise Refusal(
                    f"{cls.__name__} redefines its field '{name}'. Give the new attribute another name."
                )
    return Struct(cls, items)


def _is_redefined(cls: type, name: str) -> bool:
    """Return whether a class has a special method of its own, even one that is no plain function."""
    if cls is tuple or not overridden_names(cls, frozenset([name])):
        return False
    return not isinstance(inspect.getattr_static(cls, name), WrapperDescriptorType)


def refuse_conversions(cls: type) -> None:
    """Refuse a subclass of a number that converts itself in its own way."""
    for name in sorted(overridden_names(cls, CONVERSION_METHODS)):
        raise Refusal(f"{cls.__name__} defines {name}, which kernels do not call. Use a plain number.")


def is_computed_int(value: Value) -> bool:
    """Return whether a value is a Python integer that the kernel computes, and which may so overflow."""
    return isinstance(value, Scalar) and value.type.weak and value.type.kind == "i"


def is_unsigned(value: Value) -> bool:
    """Return whether a value is a weak integer that came from a u64, and so keeps its bits in one."""
    return is_computed_int(value) and value.node.dtype == U64


def strong(node: Node) -> Scalar:
    return Scalar(ScalarType(node.dtype), (node,))


def weak(node: Node) -> Value:
    return weakened(strong(node))


def weakened(scalar: Scalar | Struct) -> Value:
    """Return a bool, i64, u64, f64 or c128 as the Python number of its kind, or each one of a tuple."""
    if isinstance(scalar, Struct):
        return Struct(tuple, tuple(map(weakened, scalar.items)))
    kind = WEAK_INT if scalar.type.dtype == U64 else ScalarType(scalar.type.dtype, weak=True)
    if all(part.op is Op.CONSTANT for part in scalar.parts):
        return kind.python_type(*(part.value for part in scalar.parts))
    return Scalar(kind, scalar.parts)


def is_literal(value: Value) -> bool:
    return type(value) in WEAK_TYPES


def needs_u64(value: Value) -> bool:
    """Return whether a value is a literal that only a u64 holds, as a hash's first value often is."""
    return type(value) is int and 2**63 <= value < 2**64


def number_type(value: Value) -> ScalarType | None:
    return value.type if isinstance(value, Scalar | Argument) else WEAK_TYPES.get(type(value))


def as_number(value: Value, user: str) -> tuple[Value, ScalarType]:
    """Return a number with its type, and refuse any other value. `user` names the operation."""
    if is_time(value):
        raise Undefined(
            f"{user} needs a number, and got {value.type}. Divide a duration by a unit, as in "
            "d / np.timedelta64(1, 's'), or take a time's count with .astype(np.int64)."
        )
    return as_element(value, user)


def is_time(value: Value) -> bool:
    return isinstance(value, Scalar) and value.type.is_time


def common_type(x: ScalarType, y: ScalarType) -> ScalarType | None:
    """Return the type that two promote to, or None if one is a time that does not mix with the other."""
    if {x.kind, y.kind} == {"m", "M"}:
        return None
    try:
        return promote(x, y)
    except (TypeError, OverflowError):
        return None


def promoted(types: Sequence[ScalarType], user: str) -> ScalarType:
    """Return the type that all of some types promote to, or refuse them."""
    result = types[0]
    for kind in types[1:]:
        if (common := common_type(result, kind)) is None:
            raise Undefined(f"{user} cannot mix {result} and {kind}. Cast one with .astype.")
        result = common
    return result


def as_element(value: Value, user: str) -> tuple[Value, ScalarType]:
    """Do as `as_number` does, but take a time too."""
    if isinstance(value, Scalar):
        return value, value.type
    if is_member(value) and issubclass(value.cls, int):
        refuse_conversions(value.cls)
        value = value.items[0]
    elif isinstance(value, Subclassed):
        value = value.number
    if kind := number_type(value):
        return value, kind
    raise Refusal(f"{user} needs a number, and got {describe(value)}. Kernels compute with numbers only.")


def constant_of(value: Value) -> Any:
    """Return the Python value of a real number that is known at compile time, else None."""
    if is_literal(value):
        return value
    if (
        isinstance(value, Scalar)
        and value.parts[0].op is Op.CONSTANT
        and value.parts[0].dtype == value.type.dtype
    ):
        return value.node.value.item()
    return None


def is_tuple(value: Value) -> bool:
    return isinstance(value, Struct) and issubclass(value.cls, tuple)


def kind_of(value: Value) -> type[Kind] | None:
    return value.cls if isinstance(value, Struct) and issubclass(value.cls, Kind) else None


def kinds_among(values: Iterable[Value]) -> list[type[Kind]]:
    """Return the kinds of these values, in the order in which they are asked to take an operation."""
    return sorted(filter(None, map(kind_of, values)), key=lambda kind: not kind.is_whole)


def is_whole(value: Value) -> bool:
    return bool((kind := kind_of(value)) and kind.is_whole)


def items_of(result: Value) -> tuple[Value, ...]:
    """Return the items of a result that is a tuple, or else the result alone."""
    return result.items if is_tuple(result) else (result,)


def count_items(value: Value) -> int:
    """Return how many values a tuple holds, at any depth."""
    return sum(map(count_items, value.items)) if is_tuple(value) else 1


def is_member(value: Value) -> bool:
    return isinstance(value, Struct) and issubclass(value.cls, Enum)


def is_static(value: Value) -> bool:
    return not isinstance(value, Scalar | Argument | Struct)


def describe(value: Value, depth: int = 0) -> str:
    if kind := value if isinstance(value, ScalarType) else number_type(value):
        return str(kind)
    if isinstance(value, Struct) and value.cls is tuple:
        shown = [describe(item, depth + 1) for item in value.items[: _SHOWN_ITEMS if depth < 3 else 0]]
        return f"a tuple ({', '.join(shown + ['...'] * (len(shown) < len(value.items)))})"
    if isinstance(value, Struct) and value.cls in ARRAY_NAMES:
        return f"a {ARRAY_NAMES[value.cls]} of {value.items[1]}"
    if container := kind_of(value):
        return f"{container.noun} of {value.items[1]}" if container.is_whole else container.noun
    if isinstance(value, Struct) and value.cls is Text:
        return "a string with a computed number in it"
    if isinstance(value, Struct | Subclassed):
        return f"a {value.cls.__name__}"
    if value is None:
        return "None"
    if isinstance(value, str):
        return f"the string {value[:40]!r}"
    return "a function" if callable(value) or hasattr(value, "code") else f"a {type(value).__name__}"
