"""Loads and stores of vectors whose lanes are evenly spaced in memory, or are anywhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from llvmlite import ir

from gompute_py.codegen.cpu.staging import first_lanes
from gompute_py.codegen.emit import (
    INT1,
    INT32,
    INT64,
    PTR,
    VOID,
    Code,
    IRValue,
    Operand,
    Word,
    memory_type,
    splat,
    type_suffix,
)
from gompute_py.core.dtypes import DType

_MAX_SEPARATE = 16
_Access: TypeAlias = Callable[[], list[IRValue]]


def every_lane(lanes: int) -> IRValue:
    return ir.Constant(ir.VectorType(INT1, lanes), True)


@dataclass(frozen=True)
class Scattered:
    """An i64 address for each lane. Only those of the lanes in a mask need be valid."""

    code: Code
    addresses: IRValue

    def moved(self, offset: Operand) -> "Scattered":
        b = self.code.b
        return Scattered(self.code, b.add(self.addresses, splat(b, self.code.word(offset).value, self.lanes)))

    @property
    def lanes(self) -> int:
        return int(self.addresses.type.count)

    def _intrinsic(self, name: str, kind: ir.Type) -> tuple[str, IRValue]:
        pointers = self.code.b.inttoptr(self.addresses, ir.VectorType(PTR, self.lanes))
        return f"llvm.masked.{name}.{type_suffix(kind)}.{type_suffix(pointers.type)}", pointers

    def load(self, part: DType, mask: IRValue) -> IRValue:
        name, pointers = self._intrinsic("gather", kind := ir.VectorType(memory_type(part), self.lanes))
        return self.code.call(name, pointers, INT32(1), mask, ir.Constant(kind, None), result=kind).value

    def store(self, value: IRValue, part: DType, mask: IRValue) -> None:
        name, pointers = self._intrinsic("scatter", value.type)
        self.code.call(name, value, pointers, INT32(1), mask, result=VOID)


@dataclass(frozen=True)
class Repeated:
    """One address for all the lanes, as in a table."""

    start: Word
    lanes: int

    def moved(self, offset: Operand) -> "Repeated":
        return replace(self, start=self.start + offset)

    @property
    def addresses(self) -> IRValue:
        return splat(self.start.code.b, self.start.value, self.lanes)

    def load(self, part: DType, mask: IRValue = None) -> IRValue:
        return splat(self.start.code.b, self.start.load(memory_type(part), 1).value, self.lanes)

    def store(self, value: IRValue, part: DType, mask: IRValue) -> None:
        Scattered(self.start.code, self.addresses).store(value, part, mask)


@dataclass(frozen=True)
class Spaced:
    """Lanes that lie `step` bytes apart. Those from `count` on repeat the first, so every address is valid.

    If the `step` is an int, the lanes are contiguous and all of them count. If the `count` is None, all of
    them count and each is reached by itself, with no test of whether they are contiguous.
    """

    start: Word
    step: Word | int
    count: Word | None
    lanes: int

    def moved(self, offset: Operand) -> "Spaced":
        return replace(self, start=self.start + offset)

    @property
    def addresses(self) -> IRValue:
        code, numbers = (
            self.start.code,
            ir.Constant(ir.VectorType(INT64, self.lanes), list(range(self.lanes))),
        )
        if self.count is not None and not isinstance(self.step, int):
            numbers = code.b.select(
                first_lanes(self.count, self.lanes), numbers, ir.Constant(numbers.type, None)
            )
        offsets = code.b.mul(numbers, splat(code.b, code.word(self.step).value, self.lanes))
        return code.b.add(splat(code.b, self.start.value, self.lanes), offsets)

    def _each(self) -> list[Word]:
        """Return each lane's address. One load for each is faster than a gather, for a few lanes."""
        step = self.start.code.word(self.step)
        if self.count is None:
            return [self.start + step * lane for lane in range(self.lanes)]
        return [self.start + (self.count > lane).pick(step * lane, 0) for lane in range(self.lanes)]

    def _access(
        self, part: DType, whole: _Access, shortened: Callable[[IRValue], list[IRValue]], apart: _Access
    ) -> list[IRValue]:
        """Emit the quickest access that the spacing allows. `shortened` takes the lanes that count."""
        code, count = self.start.code, self.count
        if isinstance(self.step, int):
            return whole()
        if count is None:
            return apart()
        is_dense = self.step.equals(part.itemsize)

        def wide() -> list[IRValue]:
            return code.choose(is_dense, lambda: shortened(first_lanes(count, self.lanes)), apart)

        return code.choose(
            is_dense & (count >= self.lanes), whole, wide if self.lanes > _MAX_SEPARATE else apart
        )

    def load(self, part: DType, mask: IRValue = None) -> IRValue:
        code, element = self.start.code, memory_type(part)
        kind = ir.VectorType(element, self.lanes)

        def shortened(real: IRValue) -> list[IRValue]:
            first, name = self.start.load(element, 1).value, f"llvm.masked.load.{type_suffix(kind)}.p0"
            arguments = INT32(1), real, splat(code.b, first, self.lanes)
            return [code.call(name, self.start.pointer(), *arguments, result=kind).value]

        def apart() -> list[IRValue]:
            if self.lanes > _MAX_SEPARATE:
                return [Scattered(code, self.addresses).load(part, every_lane(self.lanes))]
            vector = ir.Constant(kind, None)
            for lane, address in enumerate(self._each()):
                vector = code.b.insert_element(vector, address.load(element, 1).value, INT32(lane))
            return [vector]

        return self._access(part, lambda: [self.start.load(kind, 1).value], shortened, apart)[0]

    def store(self, value: IRValue, part: DType, mask: IRValue = None) -> None:
        """Store the lanes in a mask. The others' memory may be written too, with what it already holds."""
        code, b = self.start.code, self.start.code.b
        if mask is not None:
            value = b.select(mask, value, self.load(part))

        def whole() -> list[IRValue]:
            self.start.store(code.word(value), 1)
            return []

        def shortened(real: IRValue) -> list[IRValue]:
            name = f"llvm.masked.store.{type_suffix(value.type)}.p0"
            code.call(name, value, self.start.pointer(), INT32(1), real, result=VOID)
            return []

        def apart() -> list[IRValue]:
            if self.lanes > _MAX_SEPARATE:
                assert self.count is not None
                Scattered(code, self.addresses).store(value, part, first_lanes(self.count, self.lanes))
                return []
            for lane, address in enumerate(self._each()):
                address.store(code.word(b.extract_element(value, INT32(lane))), 1)
            return []

        self._access(part, whole, shortened, apart)
