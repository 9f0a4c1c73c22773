"""Turns a kernel's error word into the user's own exception or warnings.

The word only says which statement ran. The first element to run it is found by running the kernel again on
halves of the inputs, and plain Python then runs that element to give the message and the traceback.
"""

import pkgutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from gompute_py.device.arrays import to_host
from gompute_py.device.reader import Reader
from gompute_py.device.views import View
from gompute_py.dispatch.binding import in_python
from gompute_py.dispatch.operation import Operation
from gompute_py.fingerprint.origins import users_stack_level
from gompute_py.ir.notices import FAULT_BITS, Notice, by_code
from gompute_py.ir.program import Fault

Probe: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], int]  # returns the error word of a call


class _Element(NamedTuple):
    """One element's index, its error word, and its arguments as plain Python should get them."""

    position: tuple[int, ...]
    word: int
    inputs: dict[str, Any]
    params: dict[str, Any]


class Reporter:
    """Takes the error words of one call. Without a `probe`, as for a launch, it cannot name the element."""

    def __init__(
        self,
        operation: Operation,
        notices: tuple[Notice, ...],
        probe: Probe | None = None,
        inputs: tuple[Any, ...] = (),
        params: Iterable[tuple[str, Any]] = (),
    ) -> None:
        self._operation, self._notices, self._probe = operation, notices, probe
        self._inputs, self._params = inputs, params
        self._warned = 0  # A call may take many runs, and gives each warning once.
        self._messages = {notice.arguments for notice in notices}  # those that belong to some warning

    def __call__(self, word: int, *arguments: int) -> None:
        if word & FAULT_BITS:
            raise self._exception(word)
        new, self._warned = word & ~self._warned, self._warned | word
        for bit, notice in by_code(self._notices).items():
            if notice.is_warning and new & bit:
                warnings.warn(self._warning(bit, notice), stacklevel=users_stack_level())

    def _exception(self, word: int) -> BaseException:
        name, element = self._operation.name, self._find_first(FAULT_BITS)
        code = (element.word if element else word) & FAULT_BITS
        if (notice := by_code(self._notices).get(code)) is None:
            error: BaseException = Fault(code).exception(name)
        else:
            error = (element and self._raised_in_python(notice, element)) or self._without_python(notice)
        if element is None:
            error.add_note(f"{name} raised this in its kernel.")
        else:
            values = ", ".join(f"{key} = {value}" for key, value in element.inputs.items())
            error.add_note(f"{name} raised this first at index {element.position}, where {values}.")
        return error

    def _raised_in_python(self, notice: Notice, element: _Element) -> BaseException | None:
        """Python's arithmetic may round otherwise, or raise where a kernel gives NaN, so it may disagree."""
        try:
            self._operation.evaluate(list(element.inputs.values()), element.params)
        except BaseException as error:
            if type(error) is self._class_of(notice):
                return error
            if not isinstance(error, Exception):
                raise
        return None

    def _warning(self, bit: int, notice: Notice) -> Any:
        if notice.arguments is None and (element := self._find_first(bit)):
            with warnings.catch_warnings(record=True, action="always") as caught, suppress(Exception):
                self._operation.evaluate(list(element.inputs.values()), element.params)
            for each in caught:
                if each.category is self._class_of(notice) and (str(each.message),) not in self._messages:
                    self._messages.add((str(each.message),))
                    return each.message
        return self._without_python(notice)

    def _without_python(self, notice: Notice) -> BaseException:
        cls, arguments = self._class_of(notice), notice.arguments
        if arguments is not None:
            return cls(*arguments)
        # The class's own constructor may want other arguments.
        return cls.__new__(cls, f"{notice.function} gave this, with a message that depends on the element")

    def _class_of(self, notice: Notice) -> type[BaseException]:
        """Return a notice's class. A module that runs as a script has another name than in its bundle."""
        module, _, name = notice.cls.partition(":")
        seen = (value for each in self._operation.snapshot().family() for value in each.visited.values())
        classes = [cls for cls in seen if isinstance(cls, type) and cls.__qualname__ == name]
        found: type[BaseException] | None = max(
            classes, key=lambda cls: cls.__module__ == module, default=None
        )
        return found or pkgutil.resolve_name(notice.cls)

    def _find_first(self, bits: int) -> _Element | None:
        """Return the first element in C order that sets any of these bits, if one does so on its own."""
        if (probe := self._probe) is None:
            return None
        reader, params = Reader(), {name: to_host(value) for name, value in self._params}
        arguments = self._operation.bind(reader, to_host(self._inputs), None, params)
        if (aligned := self._operation.align(reader, arguments, params)) is None:
            return None

        def parts(box: list[range]) -> dict[str, View]:
            corner, extents = [each.start for each in box], list(map(len, box))
            return {name: view.part(corner, extents) for name, view in aligned.arrays.items()}

        def word_of(box: list[range]) -> int:
            options = parts(box)
            inputs = tuple(options.pop(name, value) for name, value in arguments.inputs.items())
            word = probe(inputs, {**arguments.params, **options, **aligned.options}) & bits
            return 0 if word == Fault.NOTHING and options else word  # The mask has left nothing of this box.

        box = [range(extent) for extent in aligned.shape]
        for axis in range(len(box)):
            while (middle := len(whole := box[axis]) // 2) > 0:
                box[axis] = whole[:middle]
                if not word_of(box):
                    box[axis] = whole[middle:]
        if not (word := word_of(box)):
            return None
        cells = zip(parts(box).items(), arguments.signature.array_dtypes, strict=False)
        inputs = arguments.inputs | {
            name: in_python(view, dtype)[(0,) * len(box)] for (name, view), dtype in cells
        }
        params = arguments.rebuild_params(arguments.leaves, lambda leaf: leaf.value.copy())
        return _Element(tuple(each.start for each in box), word, inputs, params)


@contextmanager
def noting_the_index(meaning: str) -> Iterator[None]:
    """Say what the index in a kernel's own exception means, where the kernel saw only part of an array."""
    try:
        yield
    except Exception as error:
        if any(" at index " in note for note in getattr(error, "__notes__", ())):
            error.add_note(f"That index {meaning}.")
        raise
