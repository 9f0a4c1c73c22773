"""The GPU entry point, the same for both vendors: `name(begin, end, error, arrays..., layout, params)`.

It maps the elements whose C-order indices lie in [begin, end), with any grid and any block size.
`layout` (see `core.layout`) and `params` are passed by value.
"""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from gompute_py.codegen.emit import INT32, INT64, VOID, Code, IRValue, Word, memory_type, shuffle
from gompute_py.codegen.operations import block_type
from gompute_py.codegen.scalar_body import scalar_body
from gompute_py.core.dtypes import parts_of
from gompute_py.core.errors import CompileError
from gompute_py.core.layout import GPU_ARGUMENT_BYTES, axis_words, gpu_lanes, gpu_rank, layout_words
from gompute_py.core.program import Interface, Program

GLOBAL_MEMORY = 1  # both vendors' number for the address space
_MAX_UNROLLED_OPERATIONS = 600  # more copies of a heavy body only cost registers and compile time


@dataclass(frozen=True)
class Dialect:
    """What differs between vendors. `geometry` gives the thread, the block, its size and their count."""

    calling_convention: str
    geometry: Callable[[Code], tuple[Word, Word, Word, Word]]


def add_gpu_entry(module: ir.Module, program: Program, symbol: str, dialect: Dialect) -> None:
    interface = program.interface
    sizes = [dtype.itemsize for dtype in interface.operands]
    max_rank, lanes = gpu_rank(interface), gpu_lanes(interface)
    if max_rank < 1:
        raise CompileError(
            f"{program.name}: its {len(sizes)} arrays and its parameters need more than the "
            f"{GPU_ARGUMENT_BYTES} bytes that a GPU launch can carry. Split the kernel in two."
        )
    body = scalar_body(module, program, GLOBAL_MEMORY)
    pointers = [ir.PointerType(addrspace=GLOBAL_MEMORY)] * (1 + len(sizes))
    layout_type = ir.ArrayType(INT64, layout_words(max_rank, len(sizes)))
    code = Code(module, symbol, VOID, [INT64, INT64, *pointers, layout_type, block_type(interface)])
    code.function.calling_convention = dialect.calling_convention
    begin, end, error, *arrays, layout, params = code.args

    def word(index: int) -> Word:
        return code.word(code.b.extract_value(layout.value, index))

    def axis_word(axis: int, index: int) -> Word:
        return word(1 + axis * axis_words(len(sizes)) + index)

    def element(parts: list[IRValue]) -> Word:
        return code.call(body, params, error, *parts)

    thread, block, block_size, blocks = (value.cast("zext", INT64) for value in dialect.geometry(code))
    first, step = block * block_size + thread, blocks * block_size

    # A wide access must be aligned to its size, so any other view takes the second loop whole.
    starts = [array + begin * size for array, size in zip(arrays, sizes, strict=True)]
    wide = word(0).equals(1)
    for k, size in enumerate(sizes):
        wide &= axis_word(0, 1 + k).equals(size) & (starts[k].address() % (lanes * size)).equals(0)
    groups = wide.pick((end - begin) // lanes, 0)
    with code.counted_loop(first, groups, step) as group:
        addresses = [start + group * (lanes * size) for start, size in zip(starts, sizes, strict=True)]
        _map_elements(code, interface, element, addresses, lanes, aligned=True)

    with code.counted_loop(begin + groups * lanes + first, end, step) as index:
        addresses = arrays
        for axis in range(max_rank):
            outer = (
                _quotient_if(word(0) > axis + 1, index, axis_word(axis, 0))
                if axis + 1 < max_rank
                else code.word(0)
            )
            inner, index = index - outer * axis_word(axis, 0), outer
            addresses = [address + inner * axis_word(axis, 1 + k) for k, address in enumerate(addresses)]
        _map_elements(code, interface, element, addresses, 1, aligned=False)
    code.give()


def _quotient_if(condition: Word, index: Word, extent: Word) -> Word:
    """Else 0. A GPU divides in software, so this is a branch, which a flat array never takes."""
    code = condition.code
    skipped = code.b.block
    with code.when(condition):
        quotient, divided = index // extent, code.b.block
    result = code.b.phi(INT64)
    result.add_incoming(INT64(0), skipped)
    result.add_incoming(quotient.value, divided)
    return code.word(result)


def _map_elements(
    code: Code,
    interface: Interface,
    body: Callable[[list[IRValue]], Word],
    addresses: list[Word],
    count: int,
    *,
    aligned: bool,
) -> None:
    """Maps `count` adjacent elements, with one access for each array."""
    b = code.b
    widths = [parts_of(dtype)[1] for dtype in interface.operands]
    types = [
        ir.VectorType(memory_type(parts_of(d)[0]), count * w)
        for d, w in zip(interface.operands, widths, strict=True)
    ]
    # Otherwise a complex number is aligned only as its parts are.
    aligns = [
        count * d.itemsize if aligned else d.itemsize // w
        for d, w in zip(interface.operands, widths, strict=True)
    ]
    inputs = range(len(interface.inputs))
    outputs = range(len(inputs), len(widths))
    vectors = [addresses[k].load(types[k], aligns[k]).value for k in inputs]
    vectors += [ir.Constant(types[k], None) for k in outputs]

    def one_lane(vectors: list[IRValue]) -> list[IRValue]:
        """Maps the first element, and rotates the next to the front. An index that varied would spill."""
        vectors = list(vectors)
        parts = [b.extract_element(vectors[k], INT32(part)) for k in inputs for part in range(widths[k])]
        result = body(parts).value
        places = [(k, part) for k in outputs for part in range(widths[k])]
        for field, (k, part) in enumerate(places):
            vectors[k] = b.insert_element(vectors[k], b.extract_value(result, field), INT32(part))
        orders = ([*range(width, count * width), *range(width)] for width in widths)
        return [shuffle(b, vector, vector, order) for vector, order in zip(vectors, orders, strict=True)]

    if count == 1 or count * interface.operations <= _MAX_UNROLLED_OPERATIONS:
        for _ in range(count):
            vectors = one_lane(vectors)
    else:
        vectors = code.repeated(count, one_lane, vectors)
    for k in outputs:
        addresses[k].store(code.word(vectors[k]), aligns[k])
