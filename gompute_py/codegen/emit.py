"""A thin layer over llvmlite's builder, so that loops and address arithmetic read as they would in C."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from gompute_py.core.dtypes import DType
from gompute_py.core.host import IS_WINDOWS

IRType: TypeAlias = Any
IRValue: TypeAlias = Any
Operand: TypeAlias = "Word | int"

VOID, PTR = ir.VoidType(), ir.PointerType()
INT1, INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
_AMD_STACK = 5

# All our CPU code is ELF with Linux's calling convention, so that one bundle serves every operating system.
# Only the runtime, which is compiled where it runs, meets C code, and there it takes the system's convention.
_C_CONVENTION = "win64cc" if IS_WINDOWS else ""
CALLED_FROM_C = "called from C"  # the attribute of a function that Python or the system calls
# What other systems ask of a function, by the processor in a triple. Windows commits a stack one page at a
# time, and may overwrite what is below its top. macOS needs a frame record at x29 throughout.
_PORTABILITY = {
    "x86_64": ("noredzone", '"probe-stack"="inline-asm"'),
    "aarch64": ('"frame-pointer"="all"',),
}


def memory_type(dtype: DType) -> IRType:
    """Return a part's type in an array, where a bool is a byte."""
    if dtype.kind == "f":
        return FLOAT if dtype.itemsize == 4 else DOUBLE
    return ir.IntType(8 * dtype.itemsize)


def register_type(dtype: DType) -> IRType:
    return INT1 if dtype.kind == "b" else memory_type(dtype)


def shaped_like(model: IRType, element: IRType) -> IRType:
    """Return `element`, as a vector if `model` is one."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def type_suffix(kind: IRType) -> str:
    """Return a type's spelling in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return str(kind.intrinsic_name)


def _arithmetic(name: str) -> Callable[["Word", Operand], "Word"]:
    def method(self: "Word", other: Operand) -> "Word":
        return Word(self.code, getattr(self.code.b, name)(self.value, self.like(other)))

    return method


def _comparison(symbol: str) -> Callable[["Word", Operand], "Word"]:
    def method(self: "Word", other: Operand) -> "Word":
        return Word(self.code, self.code.b.icmp_signed(symbol, self.value, self.like(other)))

    return method


class Word:
    """A value in the function being built. Integers are signed, and an i64 may serve as an address."""

    def __init__(self, code: "Code", value: IRValue) -> None:
        self.code = code
        self.value = value

    def like(self, other: Operand) -> IRValue:
        return other.value if isinstance(other, Word) else ir.Constant(self.value.type, other)

    def __add__(self, other: Operand) -> "Word":
        b = self.code.b
        if isinstance(self.value.type, ir.PointerType):
            return Word(self.code, b.gep(self.value, [self.code.word(other).value], source_etype=INT8))
        return Word(self.code, b.add(self.value, self.like(other)))

    __sub__, __mul__ = _arithmetic("sub"), _arithmetic("mul")
    # Sizes and indices are never negative, and unsigned division is the cheaper.
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __invert__(self) -> "Word":
        return Word(self.code, self.code.b.not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is being built; use Code.when")

    def pick(self, then: Operand, otherwise: Operand) -> "Word":
        first = self.code.word(then)
        return Word(self.code, self.code.b.select(self.value, first.value, first.like(otherwise)))

    def bit(self, index: Operand) -> "Word":
        return (Word(self.code, self.code.b.lshr(self.value, self.like(index))) & 1).differs(0)

    def min(self, other: Operand) -> "Word":
        return (self < other).pick(self, other)

    def cast(self, instruction: str, kind: IRType) -> "Word":
        return Word(self.code, getattr(self.code.b, instruction)(self.value, kind))

    def address(self) -> "Word":
        return self.cast("ptrtoint", INT64) if isinstance(self.value.type, ir.PointerType) else self

    def pointer(self) -> IRValue:
        return self.value if isinstance(self.value.type, ir.PointerType) else self.cast("inttoptr", PTR).value

    def load(self, kind: IRType = INT64, align: int | None = None) -> "Word":
        return Word(self.code, self.code.b.load(self.pointer(), typ=kind, align=align))

    def store(self, value: Operand, align: int | None = None) -> IRValue:
        return self.code.b.store(self.code.word(value).value, self.pointer(), align=align)

    def at(self, index: Operand) -> "Word":
        """Return the address of the 64-bit word with this index."""
        return self + self.code.word(index) * 8

    def atomic(self, operation: str, value: Operand) -> "Word":
        """Apply "add" or "xchg" to the word at this address, and return its old value."""
        b = self.code.b
        return Word(
            self.code, b.atomic_rmw(operation, self.pointer(), self.code.word(value).value, "seq_cst")
        )

    def atomic_load(self) -> "Word":
        return Word(self.code, self.code.b.load_atomic(self.pointer(), "seq_cst", 8, typ=INT64))

    def publish(self, value: Operand) -> None:
        """Store a word here, so that a thread that reads it atomically sees this one's earlier stores too."""
        pointer = self.code.b.inttoptr(self.address().value, INT64.as_pointer())
        self.code.b.store_atomic(self.code.word(value).value, pointer, "release", 8)


class Variable:
    def __init__(self, code: "Code", first: Operand) -> None:
        value = code.word(first)
        self._type = value.value.type
        self._slot = code.stack(self._type)
        self.set(value)

    def get(self) -> Word:
        return self._slot.load(self._type)

    def set(self, value: Operand) -> None:
        self._slot.store(value)

    def clear(self) -> None:
        self.set(self._slot.code.word(ir.Constant(self._type, None)))


class Loop:
    def __init__(self, code: "Code") -> None:
        self._code = code
        self.top, self.done = code.new_block(), code.new_block()

    def leave_if(self, condition: Word) -> None:
        self._code.go_if(condition, self.done)

    def repeat_if(self, condition: Word) -> None:
        self._code.go_if(condition, self.top)


class Code:
    """One function under construction."""

    def __init__(
        self, module: ir.Module, name: str, result: IRType, args: Sequence[IRType], *attributes: str
    ) -> None:
        self.module = module
        name = f"{name}.{len(module.globals)}" if "internal" in attributes else name
        self.function = ir.Function(module, ir.FunctionType(result, args), name)
        for attribute in ("nounwind", *attributes):
            if attribute == "internal":
                self.function.linkage = attribute
            elif attribute == CALLED_FROM_C:
                self.function.calling_convention = _C_CONVENTION
            else:
                self.function.attributes.add(attribute)
        # llvmlite's own `add` refuses the attributes that it does not know.
        set.update(self.function.attributes, _PORTABILITY.get(module.triple.partition("-")[0], ()))
        self._prologue = ir.IRBuilder(self.new_block())
        self.b = ir.IRBuilder(self.new_block())
        self._prologue.position_before(self._prologue.branch(self.b.block))
        self.args = [Word(self, arg) for arg in self.function.args]

    @property
    def is_x86(self) -> bool:
        return bool(self.module.triple.startswith("x86_64"))

    def word(self, value: IRValue) -> Word:
        if isinstance(value, Word):
            return value
        return Word(self, ir.Constant(INT64, value) if isinstance(value, int) else value)

    def new_block(self) -> Any:
        return self.function.append_basic_block()

    def stack(self, kind: IRType, align: int | None = None) -> Word:
        slot = self._prologue.alloca(kind)
        slot.type, slot.align = PTR, align
        if self.module.triple.startswith("amdgcn"):  # llvmlite's builder has no option for the address space.
            describe, slot.type = slot.descr, ir.PointerType(addrspace=_AMD_STACK)
            slot.descr = lambda buffer: (describe(buffer), buffer.append(f", addrspace({_AMD_STACK})"))
        return Word(self, slot)

    def variable(self, first: Operand) -> Variable:
        return Variable(self, first)

    def call(self, callee: "Code | str", *args: IRValue, result: IRType = INT64) -> Word:
        """Call a function of this module, or declare and call an outside one that returns `result`."""
        values = [self.word(arg).value for arg in args]
        if isinstance(callee, Code):
            return Word(self, self.b.call(callee.function, values))
        kind = ir.FunctionType(result, [value.type for value in values])
        function = self.module.globals.get(callee) or ir.Function(self.module, kind, callee)
        function.calling_convention = "" if callee.startswith("llvm.") else _C_CONVENTION
        return Word(self, self.b.call(function, values))

    def call_address(self, address: Word, *args: Operand, result: IRType = INT64, is_c: bool = False) -> Word:
        """Call one of our own functions by its address, or with `is_c`, one that C code could call."""
        values = [self.word(arg).value for arg in args]
        kind = ir.FunctionType(result, [value.type for value in values])
        function = self.b.inttoptr(address.address().value, kind.as_pointer())
        return Word(self, self.b.call(function, values, cconv=_C_CONVENTION if is_c else None))

    def give(self, value: "Operand | None" = None) -> None:
        """Emit a return from the function."""
        if value is None:
            self.b.ret_void()
        else:
            self.b.ret(self.word(value).value)

    def barrier(self) -> None:
        """Keep LLVM from moving a memory access across this point. It emits no instruction."""
        self.b.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def go_if(self, condition: Word, target: Any) -> None:
        rest = self.new_block()
        self.b.cbranch(condition.value, target, rest)
        self.b.position_at_end(rest)

    def _go(self, target: Any, resume: Any) -> None:
        if not self.b.block.is_terminated:
            self.b.branch(target)
        self.b.position_at_end(resume)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        after = self.new_block()
        self.go_if(~condition, after)
        yield
        self._go(after, after)

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        loop = Loop(self)
        self._go(loop.top, loop.top)
        yield loop
        self._go(loop.top, loop.done)

    @contextmanager
    def counted_loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Word]:
        """Emit `for index in range(start, stop, step)`."""
        before = self.b.block
        with self.loop() as loop:
            index = Word(self, self.b.phi(INT64))
            index.value.add_incoming(self.word(start).value, before)
            loop.leave_if(index >= stop)
            yield index
            index.value.add_incoming((index + step).value, self.b.block)

    def carried_loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand,
        advance: Callable[[Word, list[IRValue]], list[IRValue]],
        values: list[IRValue],
    ) -> list[IRValue]:
        """Emit `for index in range(start, stop, step): values = advance(index, values)`."""
        before = self.b.block
        with self.counted_loop(start, stop, step) as index:
            with self.b.goto_block(index.value.parent):
                self.b.position_after(index.value)
                carried = [self.b.phi(value.type) for value in values]
            for phi, first, following in zip(carried, values, advance(index, carried), strict=True):
                phi.add_incoming(first, before)
                phi.add_incoming(following, self.b.block)
        return carried

    def either(
        self, condition: Word, then: Callable[[], list[IRValue]], otherwise: list[IRValue]
    ) -> list[IRValue]:
        """Emit `then() if condition else otherwise` as a branch."""
        skipped = self.b.block
        with self.when(condition):
            values, taken = then(), self.b.block
        results = [self.b.phi(value.type) for value in values]
        for phi, value, other in zip(results, values, otherwise, strict=True):
            phi.add_incoming(value, taken)
            phi.add_incoming(other, skipped)
        return results

    def choose(
        self, condition: Word, then: Callable[[], list[IRValue]], otherwise: Callable[[], list[IRValue]]
    ) -> list[IRValue]:
        """Emit `then() if condition else otherwise()` as a branch, whose first side is the likely one."""
        sides = []
        with self.b.if_else(condition.value, likely=True) as blocks:
            for block, build in zip(blocks, (then, otherwise), strict=True):
                with block:
                    sides.append((build(), self.b.block))
        results = [self.b.phi(value.type) for value in sides[0][0]]
        for values, source in sides:
            for phi, value in zip(results, values, strict=True):
                phi.add_incoming(value, source)
        return results


def splat(b: ir.IRBuilder, value: IRValue, lanes: int) -> IRValue:
    one = b.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, INT32(0))
    return b.shuffle_vector(one, one, ir.Constant(ir.VectorType(INT32, lanes), None))


def splat_source(vector: IRValue) -> IRValue:
    """Return the scalar that `splat` made a vector from, or None if the vector came from anything else."""
    first = vector.operands[0] if isinstance(vector, ir.ShuffleVector) else None
    return first.operands[1] if isinstance(first, ir.InsertElement) and first.type.count == 1 else None


def shuffle(b: ir.IRBuilder, first: IRValue, second: IRValue, lanes: Sequence[int]) -> IRValue:
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))
