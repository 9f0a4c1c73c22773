"""The loader of CPU code, and the rules that let one image serve every operating system."""

import re

import numpy as np
import pytest
from llvmlite import ir

import gompute_py as g
from gompute_py.codegen.cpu.host import native_machine
from gompute_py.codegen.emit import CALLED_FROM_C, DOUBLE, INT64, Code
from gompute_py.plan import linking
from gompute_py.plan.linking import Library, object_address
from gompute_py.plan.trace import c_function


def compiled(body):
    """Return the object file of a C function `f` of one integer, whose result `body` emits."""
    code = Code(module := native_machine().new_module(), "f", INT64, [INT64], CALLED_FROM_C)
    code.give(body(code, *code.args))
    return native_machine().quick_object_code(module, 2)


def read_table(code, index):
    """Return an entry of a constant table of addresses, which needs absolute relocations."""
    names = [ir.GlobalVariable(code.module, INT64, f"gompute_import_{name}") for name in ("a", "b")]
    table = ir.GlobalVariable(code.module, kind := ir.ArrayType(names[0].type, 2), "table")
    table.initializer, table.global_constant, table.linkage = kind(names), True, "private"
    return code.word(code.b.ptrtoint(table, INT64)).at(index).load()


def test_code_reaches_its_constants_python_objects_and_c_functions():
    objects = {"a": object(), "b": object()}

    def call(body, argument):
        library = Library(compiled(body), objects)
        return c_function(library["f"], 1, True)(argument)

    def scaled(code, number):
        product = code.b.fmul(code.b.sitofp(number.value, DOUBLE), DOUBLE(1.2345))
        return code.word(code.b.fptosi(product, INT64))

    assert [call(read_table, k) for k in range(2)] == list(map(id, objects.values()))
    assert call(lambda code, _: object_address(code, "b"), 0) == id(objects["b"])
    assert call(scaled, 1001) == 1235
    assert call(lambda code, items: code.call("PyTuple_Size", items), id(triple := (1, 2, 3))) == len(triple)


def test_the_c_library_calls_that_llvm_makes_reach_this_systems_library():
    def fill_and_move(code, start):
        size, no = start.load(), ir.IntType(1)(0)  # LLVM would inline a call with a constant size.
        first, second, third = ((start + 8 + size * k).pointer() for k in range(3))
        code.call("llvm.memset.p0.i64", first, ir.IntType(8)(7), size, no, result=ir.VoidType())
        code.call("llvm.memcpy.p0.p0.i64", second, first, size, no, result=ir.VoidType())
        code.call("llvm.memmove.p0.p0.i64", third, second, size, no, result=ir.VoidType())
        return size

    words, library = np.array([8, 0, 0, 0, 0]), Library(compiled(fill_and_move))
    assert c_function(library["f"], 1)(words.ctypes.data) == 8
    assert words[1:].tobytes() == bytes([7] * 24 + [0] * 8)


def test_code_that_cannot_be_loaded_is_an_error_and_no_crash(monkeypatch):
    sound = compiled(lambda code, x: x + 1)
    missing = compiled(lambda code, x: code.call("no_such_function", x))
    for code, cause in [(b"MZ" + sound[2:], "not an ELF"), (sound[:-40], ""), (missing, "no_such_function")]:
        with pytest.raises(g.DriverError, match=f"the CPU code cannot be loaded: .*{cause}"):
            Library(code)
    with pytest.raises(g.DriverError, match="no function g"):
        Library(sound)["g"]

    def refuse(pages):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(linking.CodePages, "make_executable", refuse)
    with pytest.raises(g.DriverError, match="Permission denied"):
        Library(sound)


def test_aarch64_code_keeps_to_neon_and_to_the_registers_that_macos_allows():
    def crowded(i, *, table: g.Array[g.i64]):
        items = [table[i + k] // table[k] for k in range(12)]
        return sum(a * b for a, b in zip(items, items[::-1], strict=True))

    assembly = g.map(crowded).compile("aarch64", g.i64).assembly
    assert re.search(r"\bv\d+\.2d\b", assembly) and re.search(r"\bx28\b", assembly)
    assert not re.search(r"\b([wx]18|w29|z\d+)\b", assembly)
    assert not re.search(r"^\t(?!st|ldp|(mov|add)\tx29, sp)\w+\tx29,", assembly, re.MULTILINE)


def test_x86_code_touches_each_page_of_its_stack_and_nothing_below_it():
    """Wine commits a whole stack at once, so only the code itself can show this."""
    assembly = g.sum(dtypes=[g.f64]).compile("x86-64-v3").assembly
    steps = list(map(int, re.findall(r"subq\t\$(\d+), %rsp", assembly)))
    assert max(steps) == 4096 and "$0, (%rsp)" in assembly
    assert not re.search(r"-\d+\(%rsp\)", assembly)


@pytest.mark.parametrize("arch", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_the_loop_that_touches_the_stack_runs_before_its_register_holds_anything(arch):
    assembly = g.sum(dtypes=[g.u16]).compile(arch).assembly
    functions = [text for text in assembly.split(",@function") if "movq\t%rsp, %r11" in text]
    assert functions
    for text in functions:
        assert not re.search(r"%r11|\tj\w+\t", text.partition("movq\t%rsp, %r11")[0])
