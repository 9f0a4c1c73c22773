"""The text of `spec.inspect`."""

from gompute_py.core.dtypes import parts_of, short_name
from gompute_py.core.program import Op, Program


def report(program: Program) -> str:
    # Importing a compiler loads LLVM, which `import gompute_py` must not.
    from gompute_cpu.compiler import vector_shape

    interface = program.interface
    results = program.entries[-1].interface.outputs
    inputs, outputs = (", ".join(map(short_name, side)) for side in (interface.inputs, results))
    lines = [f"{program.name}: ({inputs}) -> {f'({outputs})' if interface.returns_tuple else outputs}"]
    for function, variables in reversed(program.notes.types.items()):
        lines.append(f"variables of {function}:")
        lines += (f"  {name}: {', then '.join(types)}" for name, types in variables.items())

    nodes = [node for block in program.graph.order for node in block.nodes]
    floats = [dtype for dtype in interface.inputs if dtype.kind in "fc"]
    floats = floats or [dtype for dtype in interface.outputs if dtype.kind in "fc"]
    if floats and all(parts_of(dtype)[0].itemsize < 8 for dtype in floats):
        places = dict.fromkeys(program.notes.places[node] for node in nodes if node in program.notes.places)
        lines += [f"float64 is used at {place}" for place in places] or ["no double-precision arithmetic"]

    lanes, bits = vector_shape(program, "native")
    lines.append(f"vectorised: {lanes} elements at a step, in {bits}-bit registers")
    if any(node.op is Op.DIV and node.dtype.kind in "iu" and node.dtype.itemsize == 8 for node in nodes):
        lines.append("  64-bit integer division runs one element at a time")
    return "\n".join(lines)
