"""The loops of a reduction, in the order that `core.tree` defines, for every backend."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from gompute_py.codegen.emit import INT64, Code, IRValue, Operand, Word, memory_type
from gompute_py.codegen.operations import call_body
from gompute_py.core.dtypes import DType, part_types, parts_of
from gompute_py.core.tree import RADIX
from gompute_py.ir.program import Interface

Parts = list[IRValue]
_LEVELS = 16  # enough for 2**51 items


class Folder:
    """Folds accumulators, each held as its parts: scalars, or vectors with one accumulator in each lane."""

    def __init__(self, code: Code, combine: Code, error: Word, stop: Word) -> None:
        self._code, self._combine, self._error, self._stop = code, combine, error, stop
        self.unset = [ir.Constant(kind, None) for kind in combine.function.ftype.return_type.elements]

    def combined(self, total: Parts, value: Parts, at: Word) -> Parts:
        """Combine the total with `value`, which came from the elements that start at `at`."""
        return call_body(self._code, self._combine, None, self._error, [*total, *value])

    def fold(self, start: Word, step: Operand, depth: int, item: Callable[[Word], Parts]) -> Parts:
        """Fold up to 8**depth items, at `start`, `start + step` and so on. The first is before the stop."""
        if not depth:
            return item(start)
        code, stride = self._code, step * RADIX ** (depth - 1)

        def add(at: Word, total: Parts) -> Parts:
            value = self.fold(at, step, depth - 1, item)
            return code.either(at.differs(start), lambda: self.combined(total, value, at), value)

        return code.carried_loop(start, (start + stride * RADIX).min(self._stop), stride, add, self.unset)

    def fold_all(self, start: Word, step: Operand, item: Callable[[Word], Parts]) -> Parts:
        """Fold any number of items, eight at a time.

        The tree's higher levels are a stack of running totals, which carry like the digits of a counter.
        """
        code, stride = self._code, self._code.word(step) * RADIX
        levels = [code.stack(ir.ArrayType(part.type, _LEVELS)) for part in self.unset]

        def places(level: Word) -> list[Word]:
            pairs = zip(levels, self.unset, strict=True)
            return [code.word(code.b.gep(at.value, [level.value], source_etype=x.type)) for at, x in pairs]

        def add(at: Word, carried: Parts) -> Parts:
            number, is_last = code.word(carried[0]), at + stride >= self._stop
            total = [code.variable(code.word(part)) for part in self.fold(at, step, 1, item)]
            digits, level, size = code.variable(number), code.variable(0), code.variable(stride)
            with code.loop() as loop:
                rest = digits.get()
                with code.when((rest % RADIX).differs(0)):
                    before = [
                        p.load(x.type).value for p, x in zip(places(level.get()), self.unset, strict=True)
                    ]
                    merged = self.combined(before, [x.get().value for x in total], start + rest * size.get())
                    for variable, part in zip(total, merged, strict=True):
                        variable.set(code.word(part))
                loop.leave_if(is_last.pick(rest < RADIX, (rest % RADIX).differs(RADIX - 1)))
                digits.set(rest // RADIX)
                level.set(level.get() + 1)
                size.set(size.get() * RADIX)
            with code.when(~is_last):
                for place, variable in zip(places(level.get()), total, strict=True):
                    place.store(variable.get())
            return [(number + 1).value, *(variable.get().value for variable in total)]

        return code.carried_loop(start, self._stop, stride, add, [INT64(0), *self.unset])[1:]


def _part_addresses(arrays: Sequence[Word], dtypes: Sequence[DType], index: Word) -> list[Word]:
    return [
        array + index * dtype.itemsize + part * parts_of(dtype)[0].itemsize
        for array, dtype in zip(arrays, dtypes, strict=True)
        for part in range(parts_of(dtype)[1])
    ]


def load_element(arrays: Sequence[Word], dtypes: Sequence[DType], index: Word) -> Parts:
    pairs = zip(_part_addresses(arrays, dtypes, index), part_types(dtypes), strict=True)
    return [address.load(memory_type(part), part.itemsize).value for address, part in pairs]


def store_element(arrays: Sequence[Word], dtypes: Sequence[DType], index: Word, parts: Parts) -> None:
    for address, part, value in zip(
        _part_addresses(arrays, dtypes, index), part_types(dtypes), parts, strict=True
    ):
        address.store(address.code.word(value), part.itemsize)


def emit_finish(
    code: Code,
    bodies: tuple[Code, Code],
    interface: Interface,
    arrays: Sequence[Word],
    count: Word,
    error: Word,
) -> None:
    """Fold the last `count` lanes with the first body, apply the second to the total, and store that."""
    (combine, finish), inputs, outputs = bodies, interface.inputs, interface.outputs
    lanes = arrays[: len(inputs)]
    total = Folder(code, combine, error, count).fold(
        code.word(0), 1, 2, lambda at: load_element(lanes, inputs, at)
    )
    results = arrays[len(inputs) :][: len(outputs)]  # A total may have more fields than there are results.
    store_element(results, outputs, code.word(0), call_body(code, finish, None, error, total))
    code.give()
