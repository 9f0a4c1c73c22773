"""The meaning of each expression and simple statement. The interpreter adds calls and the outside world."""

from abc import abstractmethod
from types import GeneratorType
from typing import Any

import numpy as np
from numba.core import ir

from gompute_py.frontend import raw, slicing, tables
from gompute_py.frontend.builder import Builder
from gompute_py.frontend.casts import truth
from gompute_py.frontend.constructs import arrays, dicts, exceptions, instances, lists, masks
from gompute_py.frontend.flow import bytecode
from gompute_py.frontend.flow.bytecode import EXCEPTION
from gompute_py.frontend.flow.frames import Closure, Frame, Saved
from gompute_py.frontend.flow.loops import cursor_over
from gompute_py.frontend.flow.rewriting import Special
from gompute_py.frontend.iterators import items_in, make_iterator
from gompute_py.frontend.objects import attribute_of, item_of, lift
from gompute_py.frontend.operators import operate, overriding
from gompute_py.frontend.values import (
    UNASSIGNED,
    Method,
    PythonError,
    Refusal,
    Scalar,
    Struct,
    Text,
    Unavailable,
    Value,
    count_items,
    describe,
    is_literal,
    is_tuple,
    is_whole,
    kind_of,
    number_type,
    strong,
)

_CONVERSIONS = (lambda value: value, str, repr, ascii)  # by their number in the bytecode of an f-string


class Expressions(Builder):
    @abstractmethod
    def read_global(self, frame: Frame, name: str) -> Value: ...
    @abstractmethod
    def read_free(self, frame: Frame, name: str) -> Value: ...
    @abstractmethod
    def import_module(self, frame: Frame, name: str, level: int, names: tuple[str, ...]) -> Value: ...

    def evaluate(self, frame: Frame, expression: Any) -> Value:
        if isinstance(expression, ir.Var):
            return frame.read(expression.name)
        if isinstance(expression, ir.Const):
            value = expression.value
            if isinstance(value, Special):
                return value
            return lift(self, tuple(value) if isinstance(value, frozenset) else value)
        if isinstance(expression, ir.Global):
            # numba also writes its own uses of bool, slice and so on as globals, which users cannot shadow.
            is_own = expression.value is not ir.UNDEFINED
            return expression.value if is_own else self.read_global(frame, expression.name)
        if isinstance(expression, ir.FreeVar):
            return self.read_free(frame, expression.name)

        def read(variable: Any) -> Value:
            return frame.read(variable.name)

        match expression.op:
            case "cast":
                return read(expression.value)
            case "binop":
                return operate(self, expression.fn, read(expression.lhs), read(expression.rhs))
            case "inplace_binop":
                return self._in_place(expression, read(expression.lhs), read(expression.rhs))
            case "unary":
                return operate(self, expression.fn, read(expression.value))
            case "call":
                return self._call(frame, expression)
            case "getattr":
                return attribute_of(self, read(expression.value), expression.attr, self.read_attribute)
            case "getitem":
                value, index = read(expression.value), read(expression.index)
                if isinstance(index, Special):
                    return self._special(frame, index, value)
                is_element = isinstance(value, Scalar) and not value.type.weak
                return masks.select(self, value, index) if is_element else item_of(self, value, index)
            case "static_getitem":
                return item_of(self, read(expression.value), expression.index)
            case "pair_first" | "pair_second":
                return read(expression.value).items[expression.op == "pair_second"]
            case "build_tuple":
                built = Struct(tuple, tuple(read(item) for item in expression.items))
                self.spend(count_items(built) // 8)
                return built
            case "build_list":
                return lists.new_list(self, [read(item) for item in expression.items])
            case "build_map":
                return dicts.new_dict(self, [(read(key), read(value)) for key, value in expression.items])
            case "exhaust_iter":
                return self._unpacked(read(expression.value), expression.count)
            case "getiter":
                return cursor_over(self, read(expression.value))
            case "make_function":
                defaults = expression.defaults or ()
                values = tuple(map(read, defaults)) if isinstance(defaults, tuple) else read(defaults).items
                return Closure(expression.code, frame, values)
        raise Unavailable("this expression is not available in kernels. Use plain statements.")

    def execute(self, frame: Frame, statement: Any) -> None:
        """Build a statement that neither assigns to a variable nor leads to another block."""
        if isinstance(statement, ir.Raise):
            name = statement.exception.name if statement.exception else EXCEPTION
            if name == EXCEPTION and len({*bytecode.read(frame.code).handlers.values()}) != 1:
                raise Refusal(
                    "a kernel cannot tell which exception a bare 'raise' means here. Name it with 'as'."
                )
            self.throw(exceptions.as_exception(frame.read(name)))
        if not isinstance(statement, ir.SetItem | ir.SetAttr):
            raise Unavailable("this statement is not available in kernels. Assign to a plain variable.")
        target = frame.read(statement.target.name)
        if isinstance(statement, ir.SetAttr) and instances.is_unfinished(target):
            instances.set_field(self, target, statement.attr, frame.read(statement.value.name))
            return
        if isinstance(statement, ir.SetAttr):
            if number_type(target) and not hasattr(np.ndarray, statement.attr):
                raise PythonError(AttributeError, raw.NO_ASSIGNMENT)
            raise Refusal(raw.NO_ASSIGNMENT)
        index, value = frame.read(statement.index.name), frame.read(statement.value.name)
        if not tables.is_table(target):
            slicing.require_known_slices(self, index)
        if kind := kind_of(target):
            kind.store(self, target, index, value)
        elif number_type(target):
            if (name := self._variable_behind(frame, statement.target)) is None:
                raise Refusal(
                    "a kernel can change an element only through a local variable. Assign it to one first."
                )
            frame.write(name, masks.store(self, target, index, value))
        else:
            raw.store(self, target, index, value)

    def _variable_behind(self, frame: Frame, temporary: Any) -> str | None:
        """Return the variable that a temporary is a copy of, so that a store to an element can change it."""
        name, value, seen = temporary.name, frame.read(temporary.name), set()
        while name.startswith("$") and name in frame.copies and name not in seen:
            seen.add(name)
            name = frame.copies[name]
        return None if name.startswith("$") or frame.variables.get(name, value) is not value else str(name)

    def _in_place(self, expression: Any, left: Value, right: Value) -> Value:
        if method := overriding(self, left, expression.fn.__name__):
            return self.call(method, left, right)
        if (kind := kind_of(left)) and (
            result := kind.operate(self, expression.fn, (left, right))
        ) is not None:
            return result
        result = operate(self, expression.immutable_fn, left, right)
        is_array = isinstance(result, Scalar) and masks.is_element_array(self, left)
        return masks.updated_in_place(self, left, result) if is_array else result

    def _call(self, frame: Frame, expression: Any) -> Value:
        function, args = frame.read(expression.func.name), [frame.read(arg.name) for arg in expression.args]
        if expression.vararg:
            args += items_in(self, frame.read(expression.vararg.name), "*")
        keywords = {name: frame.read(value.name) for name, value in expression.kws}
        if expression.varkwarg:
            keywords |= dicts.entries_of(self, frame.read(expression.varkwarg.name))
        if isinstance(function, Closure) and function.code.co_name == "<genexpr>":
            return make_iterator(self, GeneratorType, Method(function, tuple(args)))
        if isinstance(function, np.ufunc) and "out" in dict(expression.kws) and keywords["out"] is not None:
            name = self._variable_behind(frame, dict(expression.kws)["out"])
            target, where = keywords.pop("out"), keywords.pop("where", True)
            result = self.call(function, *args, **keywords)
            if is_whole(target):
                chosen = result if where is True else self.call(np.where, where, result, target)
                target.cls.store(self, target, ..., chosen)
                return target
            if arrays.is_array(target):
                return arrays.store_where(self, target, where, result)
            if not isinstance(result, Scalar):
                raise Refusal(f"out= cannot take {describe(result)} here. Assign the result instead.")
            arrays.check_in_place(result.type.dtype, getattr(target, "type", result.type).dtype)
            result = masks.store(self, target, strong(truth(self, where)), result)
            if name is not None:
                frame.write(name, result)
            return result
        return self.call(function, *args, **keywords)

    def _unpacked(self, value: Value, count: int) -> Value:
        if tables.is_table(value) and len(tables.shape_of(value)) == 1:
            return Struct(tuple, tuple(tables.items_of(self, value, [count])))
        is_sequence = isinstance(value, Struct)
        if not is_sequence or len(items := items_in(self, value, "unpacking")) != count:
            message = f"{describe(value)} cannot be unpacked into {count} variables. Match their number."
            if is_sequence or number_type(value):
                raise PythonError(ValueError if is_sequence else TypeError, message)
            raise Refusal(message)
        return Struct(tuple, items)

    def _special(self, frame: Frame, special: Special, value: Value) -> Value:
        """Evaluate an operation that `rewriting` has put in place of an opcode."""
        match special.name:
            case "refuse":
                raise Unavailable(special.detail)
            case "enter":
                return exceptions.enter(value)
            case "import":
                level, names = value.items
                return self.import_module(
                    frame, special.detail, level, names.items if is_tuple(names) else ()
                )
            case "import_from":
                try:
                    return attribute_of(self, value, special.detail, self.read_attribute)
                except PythonError as error:
                    raise PythonError(ImportError, str(error)) from None
            case "caught":
                return frame.read(EXCEPTION)
            case "matches":
                return exceptions.matches(*value.items)
            case "yield":
                return lists.extend(self, frame.yielded, Struct(tuple, (value,)))
            case "save":
                return Saved(frame.variables.get(special.detail, UNASSIGNED))
            case "tuple":
                return Struct(tuple, items_in(self, value, "*"))
            case "starred":
                items, (before, after) = items_in(self, value, "unpacking"), special.detail
                if len(items) < before + after:
                    raise PythonError(ValueError, f"{len(items)} items are too few to unpack here. Add some.")
                rest = lists.new_list(self, items[before : len(items) - after])
                return Struct(tuple, (*items[:before], rest, *items[len(items) - after :]))
            case "list_extend":
                return lists.extend(self, *value.items[::-1])
            case "dict_update" | "dict_merge":
                more, target = value.items
                repeats = dicts.entries_of(self, more).keys() & dicts.entries_of(self, target).keys()
                if special.name == "dict_merge" and repeats:
                    raise Refusal(f"the argument {min(repeats)!r} is given twice. Remove one.")
                return dicts.update(self, target, more)
            case "format":
                shown, *spec = value.items
                if not all(each is None or type(each) is str or is_literal(each) for each in value.items):
                    return Struct(Text, ())
                return self.call(
                    attribute_of(self, "{:{}}", "format", getattr),
                    _CONVERSIONS[special.detail](shown),
                    *spec or [""],
                )
        assert special.name == "join"
        return "".join(value.items) if all(type(part) is str for part in value.items) else Struct(Text, ())
