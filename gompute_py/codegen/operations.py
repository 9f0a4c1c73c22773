"""Each operation of the neutral program as LLVM instructions, on scalars or on vectors."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from gompute_py.codegen.emit import (
    INT1,
    INT32,
    INT64,
    Code,
    IRType,
    IRValue,
    Word,
    memory_type,
    register_type,
    shaped_like,
    type_suffix,
)
from gompute_py.codegen.half import CONVERSIONS
from gompute_py.core.dtypes import Array, DType, part_types, parts_of
from gompute_py.ir.layout import INDEX_ADDRESS, INDEX_STRIDE
from gompute_py.ir.notices import FAULT_BITS, FIRST_WARNING
from gompute_py.ir.program import Block, Fault, Interface, Node, Op, Program, Update

# The widest load of any GPU. LLVM would otherwise raise a table's alignment to suit such a load, in a later
# function than the one before which it has already declared the table in the PTX.
_TABLE_ALIGNMENT = 32

# The builder's method for floats, for signed integers, and for unsigned ones.
_INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUB: ("fsub", "sub", "sub"),
    Op.MUL: ("fmul", "mul", "mul"),
    Op.DIV: ("fdiv", "sdiv", "udiv"),
    Op.AND: ("", "and_", "and_"),
    Op.OR: ("", "or_", "or_"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHL: ("", "shl", "shl"),
    Op.SHR: ("", "ashr", "lshr"),
    Op.SELECT: ("select",) * 3,
}
_PREDICATES = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_INTRINSICS = {
    Op.POPCOUNT: "ctpop",
    Op.ABS: "fabs",
    Op.COPYSIGN: "copysign",
    Op.SQRT: "sqrt",
    Op.FMA: "fma",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.TRUNC: "trunc",
    Op.RINT: "roundeven",
}


def block_type(interface: Interface) -> IRType:
    """Return the parameter block's type. It is never empty, since a launch cannot pass an empty argument."""
    fields = [memory_type(part) for part in part_types([slot.dtype for slot in interface.slots])]
    return ir.LiteralStructType(fields or [INT32])


def from_memory(b: ir.IRBuilder, value: IRValue, dtype: DType) -> IRValue:
    """Convert a loaded value to its register form. Any byte but 0 is a true bool, as it is to NumPy."""
    return b.icmp_unsigned("!=", value, ir.Constant(value.type, None)) if dtype.kind == "b" else value


def to_memory(b: ir.IRBuilder, value: IRValue, dtype: DType) -> IRValue:
    return b.zext(value, shaped_like(value.type, memory_type(dtype))) if dtype.kind == "b" else value


def counted_value(b: ir.IRBuilder, address: IRValue, dtype: DType) -> IRValue:
    """Return the element of `g.index` that has this i64 address."""
    number = b.udiv(
        b.xor(address, ir.Constant(address.type, INDEX_ADDRESS)), ir.Constant(address.type, INDEX_STRIDE)
    )
    return (b.sitofp if dtype.kind == "f" else b.trunc)(number, shaped_like(address.type, memory_type(dtype)))


def call_body(
    code: Code, body: Code, block: Word | None, error: Word, parts: Sequence[IRValue], mask: IRValue = None
) -> list[IRValue]:
    """Call a body, and return the parts of its outputs.

    A body with no parameters needs no `block`. With no `mask`, all lanes run.
    """
    kinds = body.function.ftype.args
    masks = [ir.Constant(kind, True) if mask is None else mask for kind in kinds[2 + len(parts) :]]
    result = code.call(
        body, ir.Constant(kinds[0], None) if block is None else block, error, *parts, *masks
    ).value
    return [code.b.extract_value(result, field) for field in range(len(result.type.elements))]


class Callee(NamedTuple):
    """What is particular to the body of a function that a program calls."""

    name: str
    is_inlined: bool
    functions: dict[Hashable, Code]  # those that have been emitted for the kernel's body
    # In a vector body, which inputs and outputs are vectors. The others are the same in every lane.
    inputs: Sequence[bool] | None = None
    outputs: Sequence[bool] | None = None


class Body:
    """The function that holds a program: the parts of its inputs in, and the parts of its outputs out.

    It takes the parameter block and the error word's address first, and for vectors the mask of the
    lanes that hold real elements last. All parts are in memory form.

    A callee that has loops also returns a flag, which is false if a poll has stopped it.
    """

    def __init__(
        self,
        module: ir.Module,
        interface: Interface,
        lanes: int | None,
        address_space: int = 0,
        callee: Callee | None = None,
    ) -> None:
        def typed(dtypes: Sequence[DType], vectors: Sequence[bool] | None) -> list[IRType]:
            kinds = enumerate(map(memory_type, part_types(dtypes)))
            return [
                ir.VectorType(t, lanes) if lanes and (vectors is None or vectors[k]) else t for k, t in kinds
            ]

        form = callee or Callee("element.body", True, {})
        args = [
            block_type(interface),
            ir.PointerType(addrspace=address_space),
            *typed(interface.inputs, form.inputs),
        ]
        args += [ir.VectorType(INT1, lanes)] if lanes else []
        self._flags = [INT1(1)] if callee and interface.has_loops else []
        result = ir.LiteralStructType(typed(interface.outputs, form.outputs) + [INT1] * len(self._flags))
        self.code = Code(
            module, form.name, result, args, "internal", "alwaysinline" if form.is_inlined else "noinline"
        )
        self.functions = form.functions
        self.b = self.code.b
        self.address_space = address_space
        self._slot_fields = _first_parts(interface.slots, [slot.dtype for slot in interface.slots])
        self._input_args = _first_parts(range(len(interface.inputs)), interface.inputs)

    def enter(self, block: Block) -> None:
        """Emit whatever must precede a block's own operations."""

    def leaf(self, node: Node) -> IRValue:
        if node.op is Op.CONSTANT:
            return ir.Constant(register_type(node.dtype), node.value.item())
        source, part = node.value
        if node.op is Op.INPUT:
            return from_memory(self.b, self.code.args[2 + self._input_args[source] + part].value, node.dtype)
        field = self.b.extract_value(self.code.args[0].value, self._slot_fields[source] + part)
        return from_memory(self.b, field, node.dtype)

    def give(self, nodes: Sequence[Node], values: Sequence[IRValue]) -> None:
        result = ir.Constant(self.code.function.ftype.return_type, None)
        parts = [to_memory(self.b, value, node.dtype) for node, value in zip(nodes, values, strict=True)]
        for index, part in enumerate(parts + self._flags):
            result = self.b.insert_value(result, part, index)
        self.b.ret(result)

    def call(
        self, function: Program, code: Code, args: Sequence[IRValue], mask: IRValue = None
    ) -> tuple[list[IRValue], IRValue]:
        """Call a function's body. Return its results, and its flag if it has one."""
        b, interface = self.b, function.interface
        parts = [to_memory(b, arg, dtype) for arg, dtype in zip(args, interface.inputs, strict=True)]
        results = call_body(self.code, code, None, self.code.args[1], parts, mask)
        finished = results.pop() if interface.has_loops else None
        return [from_memory(b, *pair) for pair in zip(results, interface.outputs, strict=True)], finished

    def fail(self, node: Node) -> None:
        error, code = self.code.args[1], self.code.word(INT32(int(node.value)))
        if node.value is Fault.NOTHING:  # The slice's elements may have ended at faults of their own.
            with self.code.when((error.load(INT32, align=4) & FAULT_BITS).equals(0)):
                error.store(code, align=4)
            return
        if node.value < FIRST_WARNING:
            error.store(code, align=4)
            return
        # Every element may warn, and only the first few should queue for the word.
        with self.code.when((error.load(INT32, align=4) & code).equals(0)):
            self.b.atomic_rmw("or", error.value, code.value, "monotonic")

    def compute(self, node: Node, args: Sequence[IRValue]) -> IRValue:
        b, op = self.b, node.op
        source = node.args[-1].dtype
        kind = shaped_like(args[-1].type, register_type(node.dtype))
        if op in _INSTRUCTIONS:
            return getattr(b, _INSTRUCTIONS[op]["fiu".find(source.kind)])(*args)
        if op in _INTRINSICS:
            return self.code.call(f"llvm.{_INTRINSICS[op]}.{type_suffix(kind)}", *args, result=kind).value
        if op in _PREDICATES:
            on_floats = b.fcmp_unordered if op is Op.NE else b.fcmp_ordered
            compare = {"f": on_floats, "i": b.icmp_signed}.get(source.kind, b.icmp_unsigned)
            return compare(_PREDICATES[op], *args)
        (x,) = args
        if op is Op.ANY:
            return x
        if op is Op.NEG:
            return b.fneg(x) if source.kind == "f" else b.sub(ir.Constant(kind, None), x)
        if op is Op.BITCAST:
            return b.bitcast(x, kind)
        if op in CONVERSIONS:
            return CONVERSIONS[op](self.code, x)
        if op is Op.CONVERT:
            return self.convert(x, source, node.dtype)
        if op is Op.LOAD:
            return from_memory(b, self.load(x, node.dtype), node.dtype)
        assert op is Op.LOOKUP
        return from_memory(b, self.lookup(node.value, x, source), node.dtype)

    def convert(self, x: IRValue, source: DType, dtype: DType) -> IRValue:
        grows = source.kind == "b" or dtype.itemsize > source.itemsize
        if source.kind == "f":
            name = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if source.kind == "i" else "zext"
        return getattr(self.b, name)(x, shaped_like(x.type, register_type(dtype)))

    def load(self, address: IRValue, dtype: DType) -> IRValue:
        return self._pointer(address).load(memory_type(dtype), self._alignment(dtype)).value

    def store(self, address: IRValue, value: IRValue, dtype: DType) -> None:
        self._pointer(address).store(self.code.word(value), self._alignment(dtype))

    def update(self, node: Node, address: IRValue, value: IRValue, scope: str | None = None) -> None:
        """Update one entry of a table with a value in memory form. With a `scope`, the update is atomic."""
        pointer, align = self._pointer(address), self._alignment(node.args[2].dtype)
        if node.value is Update.STORE:
            pointer.store(self.code.word(value), align)
        elif scope is not None:
            self.b.atomic_rmw(node.value.value, pointer.value, value, f'syncscope("{scope}") monotonic')
        else:
            old, new = pointer.load(), self.code.word(value)
            pointer.store(old + new if node.value is Update.ADD else (old > new).pick(old, new))

    def _pointer(self, address: IRValue) -> Word:
        return Word(self.code, self.b.inttoptr(address, ir.PointerType(addrspace=self.address_space)))

    def _alignment(self, dtype: DType) -> int:
        """Return a table's alignment.

        A host table may be a field of packed records, but a GPU's is our copy.
        """
        return dtype.itemsize if self.address_space else 1

    def lookup(self, table: Array, index: IRValue, index_type: DType) -> IRValue:
        offset = Word(self.code, self.b.zext(index, INT64)) * table.itemsize
        return (self.table_address(table) + offset).load(memory_type(table.dtype), table.itemsize).value

    def table_address(self, table: Array) -> Word:
        name = f"table.{table.dtype.name}.{hashlib.sha256(table.tobytes()).hexdigest()[:16]}"
        variable = self.code.module.globals.get(name)
        if variable is None:
            kind = ir.ArrayType(memory_type(table.dtype), len(table))
            variable = ir.GlobalVariable(self.code.module, kind, name, addrspace=self.address_space)
            variable.initializer = ir.Constant(
                kind, [v if table.dtype.kind == "f" else int(v) for v in table.tolist()]
            )
            variable.global_constant, variable.linkage, variable.align = True, "internal", _TABLE_ALIGNMENT
            variable.type = ir.PointerType(addrspace=self.address_space)
        return Word(self.code, variable)


def _first_parts(keys: Sequence[Any], dtypes: Sequence[DType]) -> dict[Any, int]:
    starts, total = {}, 0
    for key, dtype in zip(keys, dtypes, strict=True):
        starts[key] = total
        total += parts_of(dtype)[1]
    return starts
