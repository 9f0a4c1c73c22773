"""The operations that LLVM would otherwise run one lane at a time."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from gompute_py.codegen.emit import (
    INT1,
    INT32,
    INT64,
    PTR,
    IRValue,
    memory_type,
    shuffle,
    splat,
    type_suffix,
)
from gompute_py.codegen.operations import Body
from gompute_py.core.dtypes import F32, F64, I64, Array, DType
from gompute_py.core.program import Interface, Node, Op

# AVX-512's shuffle of two registers, by the element's kind and size.
_PERMUTES = {("f", 4): "ps", ("f", 8): "pd", ("i", 4): "d", ("u", 4): "d", ("i", 8): "q", ("u", 8): "q"}
_REGISTER_PAIR_BYTES = 128


class VectorBody(Body):
    def __init__(self, module: ir.Module, interface: Interface, lanes: int, register_bits: int) -> None:
        super().__init__(module, interface, lanes)
        self._lanes = lanes
        self._has_permute = register_bits == 512

    def compute(self, node: Node, args: Sequence[IRValue]) -> IRValue:
        dtype = node.dtype
        by_variable = node.op is Op.DIV and node.args[1].op is not Op.CONSTANT
        if (
            by_variable
            and dtype.kind in "iu"
            and dtype.itemsize <= 4
            and isinstance(args[0].type, ir.VectorType)
        ):
            # No CPU divides integer vectors. With over twice their bits, a float quotient truncates exactly.
            wide = F64 if dtype.itemsize == 4 else F32
            return self.convert(self.b.fdiv(*(self.convert(x, dtype, wide) for x in args)), wide, dtype)
        return super().compute(node, args)

    def lookup(self, table: Array, index: IRValue, index_type: DType) -> IRValue:
        if not isinstance(index.type, ir.VectorType):
            return super().lookup(table, index, index_type)
        permutable = self._has_permute and (table.dtype.kind, table.itemsize) in _PERMUTES
        if permutable and table.nbytes <= _REGISTER_PAIR_BYTES and self._lanes * table.itemsize >= 64:
            return self._permute(table, self.convert(index, index_type, np.dtype(f"u{table.itemsize}")))

        b, lanes = self.b, self._lanes
        offsets = b.mul(self.convert(index, index_type, I64), splat(b, INT64(table.itemsize), lanes))
        addresses = b.add(splat(b, self.table_address(table).address().value, lanes), offsets)
        pointers = b.inttoptr(addresses, ir.VectorType(PTR, lanes))
        kind = ir.VectorType(memory_type(table.dtype), lanes)
        name = f"llvm.masked.gather.{type_suffix(kind)}.{type_suffix(pointers.type)}"
        every = ir.Constant(ir.VectorType(INT1, lanes), True)
        return self.code.call(
            name, pointers, INT32(table.itemsize), every, ir.Constant(kind, None), result=kind
        ).value

    def _permute(self, table: Array, index: IRValue) -> IRValue:
        """A table that fits two registers is read with one shuffle, where a gather takes a load a lane."""
        b, count = self.b, 64 // table.itemsize
        kind = ir.VectorType(memory_type(table.dtype), count)
        low, high = (ir.Constant(kind, half.tolist()) for half in np.resize(table, (2, count)))
        name = f"llvm.x86.avx512.vpermi2var.{_PERMUTES[table.dtype.kind, table.itemsize]}.512"
        pieces = [
            self.code.call(
                name, low, shuffle(b, index, index, range(start, start + count)), high, result=kind
            ).value
            for start in range(0, self._lanes, count)
        ]
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [shuffle(b, x, y, range(2 * x.type.count)) for x, y in pairs]
        return pieces[0]
