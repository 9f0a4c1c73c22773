"""Evaluates expressions and calls, inlining every function that a kernel reaches."""

import dataclasses
import inspect
import linecache
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn, Protocol

from gompute_py import mathlib
from gompute_py.core.declaration import read_signature
from gompute_py.core.derived import DERIVED_FILE, derived_result
from gompute_py.core.dtypes import F64
from gompute_py.core.errors import CompileError, OperandError
from gompute_py.core.params import field_names
from gompute_py.core.spec import Spec
from gompute_py.fingerprint.contents import has_contents, spell_import
from gompute_py.fingerprint.origins import is_users, wrapped_attribute
from gompute_py.frontend.builder import PathEnds
from gompute_py.frontend.constructs import arrays, dicts, exceptions, instances, lists
from gompute_py.frontend.constructs.outside import lift_contents, unwrapped
from gompute_py.frontend.derivatives import call_derived
from gompute_py.frontend.flow.budget import Budget
from gompute_py.frontend.flow.expressions import Expressions
from gompute_py.frontend.flow.frames import Closure, Frame, LoopTypes, Walk
from gompute_py.frontend.flow.obstacles import Obstacles
from gompute_py.frontend.functions import find_builtin, is_elementwise, name_of, python_errors
from gompute_py.frontend.heap import PREFIX, Ref
from gompute_py.frontend.inner_specs import bind_call, call_spec
from gompute_py.frontend.iterators import consume
from gompute_py.frontend.objects import Builtin, attribute_of, lift
from gompute_py.frontend.rows.functions import call_on_rows
from gompute_py.frontend.values import (
    Method,
    PythonError,
    Refusal,
    Struct,
    Unavailable,
    Undefined,
    Value,
    describe,
    is_literal,
    is_static,
    kind_of,
    struct,
)
from gompute_py.ir.builder import ProgramTooLarge
from gompute_py.ir.expansion import Library
from gompute_py.ir.program import MAX_RECURSION, Fault, Node
from gompute_py.mathlib.small_arrays import FORMULAS

MAX_DEPTH = 100
_STEPS_PER_CALL = 4
_CHANGED = "{} has changed since the spec's first use, so its kernels would disagree. Make the spec again."


class Environment(Protocol):
    """Answers the reads that a function makes outside itself. A kernel's is a fingerprint's `Recorder`."""

    def of_inner(self, spec: Spec) -> "Environment": ...

    def global_value(self, function: FunctionType, name: str) -> Any: ...

    def closure_value(self, function: FunctionType, name: str) -> Any: ...

    def attribute(self, owner: object, name: str) -> Any: ...

    def contents(self, owner: object) -> Any: ...

    def imported(self, function: FunctionType, statement: str) -> Any: ...

    def user_method(self, cls: type, name: str) -> FunctionType | None: ...

    def is_altered(self, function: FunctionType, defaults: bool) -> bool: ...

    def is_replaced(self, cls: type, name: str) -> bool: ...


class Reached(Exception):
    """A pass has come to a call of its `stop_at`. The arguments are that call's, by position and by name."""


class Interpreter(Expressions):
    """Makes one pass over a kernel, and builds its typed program."""

    def __init__(
        self, environment: Environment, library: Library, loop_types: LoopTypes, budget: Budget
    ) -> None:
        super().__init__(library)
        self.environment = environment
        self._loop_types, self._budget = loop_types, budget
        self._frames: list[Frame] = []
        self._own_frames: list[Frame] = []  # those of the user's functions
        self._active: list[Hashable] = []
        self._unaltered: set[tuple[FunctionType, bool]] = set()
        self._calls: dict[Hashable, int] = {}
        self.obstacles: Obstacles | None = None  # With these, the pass goes on after an error.
        self.stop_at: FunctionType | None = None  # A call of it ends the pass.
        self.variable_types: dict[str, dict[str, list[str]]] = {}  # by function, then by variable
        self.float64_places: dict[Node, tuple[CodeType, int]] = {}  # the user's line of each node with an f64
        self.derived_places: dict[Node, tuple[CodeType, int]] = {}  # and of each that may be differentiated

    def append(self, node: Node) -> Node:
        self.spend(1)
        if self._own_frames and any(value.dtype == F64 for value in (node, *node.args)):
            self.float64_places[node] = self._own_frames[-1].code, self._own_frames[-1].line
        if self._own_frames and self.is_differentiating:
            self.derived_places[node] = self._own_frames[-1].code, self._own_frames[-1].line
        return super().append(node)

    def spend(self, steps: int) -> None:
        self._budget.spend(steps)

    def user_method(self, cls: type, name: str) -> FunctionType | None:
        self.refuse_if_replaced(cls, name)
        return self.environment.user_method(cls, name)

    def refuse_if_replaced(self, cls: type, name: str) -> None:
        if self.environment.is_replaced(cls, name):
            raise Refusal(_CHANGED.format(f"{cls.__name__}.{name}"))

    def call(self, function: Value, /, *args: Value, **keywords: Value) -> Value:
        if function is derived_result:
            return call_derived(self, *args, **keywords)
        if (result := call_on_rows(self, function, args, keywords)) is not NotImplemented:
            return result
        if args and arrays.is_sequence(args[0]) and (formula := FORMULAS.get(id(function))):
            bind_call(name_of(function), inspect.signature(formula), args, keywords)
            return self.call(formula, arrays.as_array(self, args[0]), *args[1:], **keywords)
        if builtin := find_builtin(function):
            return self._call_builtin(function, builtin, args, keywords)
        if isinstance(function, Method):
            return self.call(function.function, *function.args, *args, **function.keywords | keywords)
        if function is partial and args:
            return Method(args[0], args[1:], keywords)
        if isinstance(function, Spec):
            return call_spec(self, function, args, keywords)
        if isinstance(function, Closure) or is_users(function):
            operands = function, *args, *keywords.values()
            return self._budget.call(self, operands, partial(self.inline, function, args, keywords))
        if isinstance(function, type) and issubclass(function, tuple) and field_names(function):
            if "_fields" not in vars(next(cls for cls in function.__mro__ if "__new__" in vars(cls))):
                raise Refusal(f"{function.__name__} has a __new__ of its own. Build it in a plain function.")
            arguments = bind_call(function.__name__, inspect.signature(function), args, keywords)
            items = tuple(lift(self, value) for value in arguments.values())
            return struct(function, items, self.user_method)
        if isinstance(function, type) and dataclasses.is_dataclass(function):
            return instances.build_dataclass(self, function, args, keywords)
        cls = function.cls if isinstance(function, Struct) else type(function)
        if method := self.user_method(cls, "__call__"):
            return self.call(method, function, *args, **keywords)
        if function is print:
            raise Unavailable(
                "print is not available in kernels. To debug, run the function with spec.reference()."
            )
        if exceptions.is_exception_class(function):
            return exceptions.without_message(function) if keywords else Struct(function, args)
        if not callable(function):
            raise Refusal(f"{describe(function)} cannot be called. Check the name.")
        if name_of(function).startswith(("np.random.", "Random.")):
            raise Unavailable(
                f"{name_of(function)} is not available in kernels. Draw from g.Random(seed, stream), with "
                "an input from g.index as the stream."
            )
        raise Unavailable(
            f"{name_of(function)} is not available in kernels. Call it before the kernel and pass its "
            "result in, or write it as a Python function."
        )

    def _call_builtin(
        self, function: Value, builtin: Builtin, args: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        _check_call(builtin.name, builtin.handler, len(args), tuple(keywords))
        if not builtin.takes_containers and any(map(kind_of, (*args, *keywords.values()))):
            if is_elementwise(function) and any(map(arrays.is_sequence, args)):
                return arrays.elementwise(self, lambda *items: self.call(function, *items, **keywords), *args)
            args, keywords = (
                tuple(map(self._as_tuple, args)),
                {k: self._as_tuple(v) for k, v in keywords.items()},
            )
        if classes := python_errors(function, args):
            self.refuse_if_caught(builtin.name, *classes)
        return builtin.handler(self, *args, **keywords)

    def _as_tuple(self, value: Value) -> Value:
        """Return a list or an array as nested tuples. Any other value stays as it is."""
        if not (kind_of(value) and arrays.is_sequence(value)):
            return value
        return Struct(tuple, tuple(map(self._as_tuple, consume(self, value).items)))

    def call_site(self) -> Hashable:
        return tuple((frame.code, frame.place[-2:]) for frame in self._frames)

    def inline(
        self,
        callee: FunctionType | Closure,
        args: tuple[Value, ...],
        keywords: dict[str, Value],
        finish: Callable[[Value], Value] = lambda value: value,
    ) -> Value:
        if callee is self.stop_at:
            raise Reached(args, keywords)
        frame = Frame(callee, self._next_place())
        if frame.code.co_name == "<genexpr>":
            frame.yielded = lists.new_list(self, ())
        for name, value in self._arguments(callee, frame.code, args, keywords).items():
            frame.write(name, value)
        # A helper may be entered again with other functions or constants, and that is no recursion.
        key = callee, *(_static_key(value) for value in frame.variables.values())
        if self._active.count(key) > MAX_RECURSION:
            self.fail(Fault.RECURSION)
            raise PathEnds
        is_own = not _in_library(frame)
        if is_own and len(self._own_frames) > MAX_DEPTH:
            raise Refusal(
                f"the calls nest more than {MAX_DEPTH} deep at {frame.code.co_name}. "
                "Flatten the helpers, or use a loop."
            )
        uses_defaults = len(args) + len(keywords) < frame.code.co_argcount + frame.code.co_kwonlyargcount
        if isinstance(callee, FunctionType) and (callee, uses_defaults) not in self._unaltered:
            if self.environment.is_altered(callee, uses_defaults):
                raise Refusal(_CHANGED.format(f"the code or a default of {callee.__name__}"))
            self._unaltered.add((callee, uses_defaults))
        self._active.append(key)
        self._frames.append(frame)
        self._own_frames += [frame] * is_own
        try:
            self.spend(_STEPS_PER_CALL)
            result = Walk(self, frame, self, self._loop_types, finish).run()
            return result if frame.yielded is None else consume(self, frame.yielded)
        except (Refusal, ProgramTooLarge) as refusal:
            if frame.code.co_filename == DERIVED_FILE:
                raise
            if not is_own:
                raise (Refusal if isinstance(refusal, Refusal) else ProgramTooLarge)(
                    str(refusal)
                ) from refusal
            if isinstance(refusal, Refusal):
                frame.line = refusal.line or frame.line
            error = located(str(refusal), self.where(), error_class(refusal))
            if isinstance(refusal, ProgramTooLarge):
                self._loop_types.settled = True  # Another pass would only take as long again.
            raise error from None
        finally:
            self._frames.pop()
            if is_own:
                self._note_types(self._own_frames.pop())
            self._active.pop()

    def _note_types(self, frame: Frame) -> None:
        known = self.variable_types.setdefault(frame.code.co_name, {})
        for name, value in frame.history:
            is_shown = not is_static(value) or is_literal(value)
            if is_shown and (shown := describe(value)) not in known.setdefault(name, []):
                known[name].append(shown)

    def _next_place(self) -> tuple[Hashable, ...]:
        place = self._frames[-1].place if self._frames else ()
        self._calls[place] = self._calls.get(place, 0) + 1
        return *place, "call", self._calls[place]

    def _arguments(
        self,
        callee: FunctionType | Closure,
        code: CodeType,
        args: tuple[Value, ...],
        keywords: dict[str, Value],
    ) -> dict[str, Value]:
        if len(args) == code.co_argcount and not (keywords or code.co_kwonlyargcount or is_variadic(code)):
            return dict(zip(code.co_varnames, args, strict=False))
        if isinstance(callee, Closure):
            cells = tuple(CellType() for _ in code.co_freevars)
            callee = FunctionType(code, {}, argdefs=callee.defaults, closure=cells)
        signature = read_signature(callee, follow_wrapped=False)
        arguments = bind_call(code.co_name, signature, args, keywords)
        gathered = [name for name, p in signature.parameters.items() if p.kind is p.VAR_KEYWORD]
        return {
            name: dicts.new_dict(self, value.items()) if name in gathered else lift(self, value)
            for name, value in arguments.items()
        }

    @contextmanager
    def inside(self, spec: Spec) -> Iterator[None]:
        # A spec has its own snapshot of its globals, which may be older than its caller's.
        outer = self.environment, self.raw
        self.environment, self.raw = self.environment.of_inner(spec), None
        try:
            yield
        finally:
            self.environment, self.raw = outer

    # The world outside the kernel.

    def read_global(self, frame: Frame, name: str) -> Value:
        try:
            return lift(self, self.environment.global_value(frame.function, name))
        except KeyError:
            raise Refusal(f"'{name}' is not defined. Define it before the kernel's first use.") from None

    def read_free(self, frame: Frame, name: str) -> Value:
        while isinstance(frame.callee, Closure):
            frame = frame.callee.outer
            if name in frame.code.co_cellvars:
                return frame.read(name)
        try:
            return lift(self, self.environment.closure_value(frame.function, name))
        except ValueError:
            raise Refusal(f"'{name}' has no value yet. Assign it before the kernel's first use.") from None

    def read_attribute(self, owner: object, name: str) -> Any:
        return self.environment.attribute(owner, name)

    def import_module(self, frame: Frame, name: str, level: int, names: tuple[str, ...]) -> Value:
        try:
            return self.environment.imported(frame.function, spell_import(name, level, names))
        except ImportError as error:
            raise PythonError(type(error), f"{error}. Install it, or check the name.") from None

    def lift_object(self, value: Any) -> Value:
        if name := wrapped_attribute(value):
            return unwrapped(value, lift(self, self.environment.attribute(value, name)))
        if not has_contents(value):
            return value
        if id(value) not in self.tuples:
            self.tuples[id(value)] = value, value  # An item that is the container itself stays opaque.
            self.tuples[id(value)] = value, lift_contents(self, value, self.environment.contents(value))
        return self.tuples[id(value)][1]

    # The heap, loops and exceptions.

    def new_key(self) -> str:
        return self._key_for(self._next_place())

    def unused_key(self) -> str:
        return self._key_for(object())

    def _key_for(self, place: Hashable) -> str:
        keys = self._loop_types.keys
        return keys.setdefault(place, f"{PREFIX}{len(keys)}")

    def is_in_users_code(self) -> bool:
        return bool(self._frames) and self._frames[-1] in self._own_frames[-1:]

    def scopes(self) -> list[dict[str, Value]]:
        return [*(frame.variables for frame in self._frames), self.heap.cells]

    def where(self) -> list[tuple[CodeType, int]]:
        return [(f.code, f.line) for f in self._frames if f.code.co_filename != DERIVED_FILE]

    def unroll_loops(self, most: int, since: Ref | None = None) -> bool:
        types, trips = self._loop_types, 1
        loops = [loop for loop in types.open if since is None or since.key in loop.cells]
        chosen = set()
        for loop in reversed(loops):
            if loop.trips is not None and (trips := trips * loop.trips) <= most:
                chosen.add(loop.key)
        if chosen - types.unrolled:
            types.unrolled |= chosen
            types.settled = False
            raise Refusal("this loop must be unrolled.")
        return bool(loops)

    def innermost_loop(self) -> Hashable:
        return self._loop_types.open[-1].key if self._loop_types.open else None

    def recall(self, subject: Hashable) -> Any:
        return self._loop_types.facts.get(subject)

    def learn(self, facts: Mapping[Any, Any], only_if_settled: bool = False) -> None:
        types = self._loop_types
        if facts.keys() - types.facts.keys() and (types.settled or not only_if_settled):
            types.facts |= facts
            types.settled = False
            raise Refusal("the kernel must be read again.")

    def throw(self, exception: Struct) -> NoReturn:
        if frame := next((frame for frame in reversed(self._frames) if frame.handler), None):
            assert frame.handler is not None
            self.effects += 1
            frame.catch(frame.handler, exceptions.without_message(exception.cls))
        else:
            exceptions.end_element(self, exception)
        raise PathEnds

    def _catches(self, *classes: type[BaseException]) -> bool:
        """Return whether an `except` around the statement being built might take one of these classes."""
        for frame in self._frames:
            handler = frame.handler
            while handler:
                if handler.classes is None:
                    return True
                for first, *rest in handler.classes:
                    value = self.read_global(frame, first)
                    for name in rest:
                        value = attribute_of(self, value, name, self.read_attribute)
                    if any(exceptions.matches(value, Struct(cls, ())) for cls in classes):
                        return True
                handler = handler.outer
        return False

    def check_index(self, inside: Node, fault: Fault) -> None:
        if self.is_in_users_code() and self._catches(IndexError):
            exceptions.throw_if(self, self.negated(inside), exceptions.without_message(IndexError))
        else:
            (self.trap_if if self.rows else self.fail_if)(self.negated(inside), fault)

    def refuse_if_caught(self, action: str, *classes: type[Exception]) -> None:
        if self.is_in_users_code() and (caught := next(filter(self._catches, classes), None)):
            raise Refusal(
                f"in Python, {action} may raise {caught.__name__} into an 'except' here, and in a "
                "kernel it does not. Remove the 'try', and test the operands with 'if'."
            )

    def recover(self, frame: Frame, statement: Any, error: Exception) -> Value:
        if isinstance(error, PythonError) and self._catches(error.cls):
            self.throw(exceptions.without_message(error.cls))
        if self.obstacles is None or frame not in self._own_frames[-1:] or not self._loop_types.settled:
            raise error
        if isinstance(error, Refusal):
            frame.line = error.line or frame.line
        report = located(str(error), self.where()) if isinstance(error, Refusal) else error
        return self.obstacles.pass_over(self, frame, statement, report, isinstance(error, Unavailable))


def error_class(refusal: Exception) -> type[CompileError]:
    return OperandError if isinstance(refusal, Undefined) else CompileError


def located(
    message: str, calls: list[tuple[CodeType, int]], cls: type[CompileError] = CompileError
) -> CompileError:
    """Return the error for a fault at the last of `calls`. Each is a function's code and a line in it."""
    code, line = calls[-1]
    source = linecache.getline(code.co_filename, line).strip()
    callers = [f"Called from {format_place(*call)}." for call in calls[-2::-1][:3]]
    return cls(
        "\n".join([format_place(code, line), *([f"    {source}"] if source else []), message, *callers])
    )


def format_place(code: CodeType, line: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line}, in {code.co_name}"


def _static_key(value: Value) -> Hashable:
    """Return what the compiler knows of an argument that may decide where a recursion ends."""
    if isinstance(value, Struct):
        return len(value.items)
    return (
        value if is_literal(value) else id(value) if isinstance(value, Closure) or callable(value) else None
    )


def _in_library(frame: Frame) -> bool:
    is_derived = frame.code.co_filename == DERIVED_FILE
    return is_derived or (frame.function.__module__ or "").startswith(mathlib.__name__)


@lru_cache(maxsize=1024)
def _check_call(name: str, handler: Callable[..., Value], count: int, keywords: tuple[str, ...]) -> None:
    """Refuse a call whose arguments do not fit a handler, which also takes the builder."""
    bind_call(name, inspect.signature(handler), (None,) * (count + 1), dict.fromkeys(keywords))


def is_variadic(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
