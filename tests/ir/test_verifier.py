"""The verifier accepts a valid program, and finds each fault that is planted in it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import gompute_py as g
from gompute_py.core.dtypes import BOOL, F32, F64, I32, I64
from gompute_py.core.rows import Rows
from gompute_py.core.slots import Slot
from gompute_py.frontend import translate
from gompute_py.frontend.programs.library import library_program
from gompute_py.ir.builder import ProgramBuilder
from gompute_py.ir.math_functions import Math
from gompute_py.ir.program import (
    LEAVES,
    Block,
    Branch,
    Fault,
    Interface,
    Jump,
    Memory,
    Node,
    Op,
    Program,
    Return,
    Stage,
)
from gompute_py.ir.verifier import InvalidProgram, verify
from tests.ir.programs import stages

constant = ProgramBuilder.constant


@pytest.fixture
def p():
    """The named pieces of a program that does `while x < 9: x = exp(x)` and then returns `-x`."""
    b = ProgramBuilder()
    x, carried = Node(Op.INPUT, F32, value=(0, 0)), Node(Op.MERGED, F32)
    b.block = header = Block(params=[carried])
    b.entry.exit = Jump(header, (x,))
    test = b.op(Op.LT, carried, 9)
    body, after = b.branch(test)
    b.block = body
    grown = b.append(Node(Op.MATH, F32, (carried,), (Math.EXP, 0)))
    body.exit = Jump(header, (grown,))
    b.block = after
    result = b.op(Op.NEG, carried)
    b.close([result])
    entry, stage = b.entry, Stage.TYPED
    return SimpleNamespace(**locals())


def check(p):
    verify(Program("sample", p.entry, Interface((F32,), (F32,), False, ()), p.stage))


def test_a_valid_program_passes_until_its_stage_forbids_math(p):
    check(p)
    p.stage = Stage.EXPANDED
    with pytest.raises(InvalidProgram, match=r"not expanded, in b\d at '%\d: f32 = math\.exp %0'"):
        check(p)


def second_latch(p):
    p.body.exit = Branch(tuple(Block(exit=Jump(p.header, (p.grown,))) for _ in range(2)), (p.test,))


def side_entrance(p):
    shared = Block(exit=Jump(p.header, (p.x,)))
    p.body.exit = Jump(shared, ())
    sides = Block(exit=Jump(p.header, (p.x,))), Block(exit=Jump(shared, ()))
    p.entry.exit = Branch(sides, (constant(True, BOOL),))


def effect_as_operand(p):
    p.after.nodes[:0] = [effect := Node(Op.FAIL, BOOL, value=Fault.BIN)]
    p.after.nodes.append(Node(Op.AND, BOOL, (effect, effect)))


def use_before_definition(p):
    p.after.nodes.insert(0, Node(Op.ABS, F32, (p.result,)))


def returning(node):
    return lambda p: setattr(p.after, "exit", Return((node,)))


FAULTS = {
    "use outside the defining branch": (lambda p: setattr(p.result, "args", (p.grown,)), "every path"),
    "use before definition": (use_before_definition, "every path"),
    "use of itself": (lambda p: setattr(p.result, "args", (p.result,)), "every path"),
    "use of a removed node": (lambda p: p.body.nodes.clear(), "every path"),
    "use of a stray parameter": (returning(Node(Op.MERGED, F32)), "every path"),
    "two definitions": (lambda p: p.after.nodes.append(p.test), "defined twice"),
    "effect as operand": (effect_as_operand, "has no value"),
    "leaf in a block": (lambda p: p.after.nodes.append(p.x), "a leaf stands"),
    "operation as parameter": (lambda p: setattr(p.carried, "op", Op.ADD), "not a merged value"),
    "mistyped constant": (returning(Node(Op.CONSTANT, F32, value=np.float64(1))), "valid constant"),
    "Python constant": (returning(Node(Op.CONSTANT, F32, value=1.0)), "valid constant"),
    "unknown input": (returning(Node(Op.INPUT, F32, value=(1, 0))), "valid input"),
    "unknown part": (returning(Node(Op.INPUT, F32, value=(0, 1))), "valid input"),
    "unknown slot": (returning(Node(Op.SLOT, F32, value=(Slot(0, F32), 0))), "valid slot"),
    "short jump": (lambda p: setattr(p.body, "exit", Jump(p.header, ())), r"passes \(\) where \(f32\)"),
    "mistyped jump": (lambda p: setattr(p.body, "exit", Jump(p.header, (p.test,))), r"passes \(bool_\)"),
    "mistyped return": (returning(constant(1, F64)), r"passes \(f64\) where \(f32\)"),
    "float condition": (lambda p: setattr(p.header, "exit", replace(p.header.exit, args=(p.x,))), "bool_"),
    "two returns": (lambda p: setattr(p.body, "exit", Return((p.x,))), "2 returns"),
    "no return": (lambda p: setattr(p.after, "exit", Jump(p.header, (p.x,))), "0 returns"),
    "jump to a branch's target": (
        lambda p: setattr(p.body, "exit", Jump(p.after, ())),
        "another predecessor",
    ),
    "jump to the entry": (lambda p: setattr(p.body, "exit", Jump(p.entry, ())), "entry block"),
    "second latch": (second_latch, "one from its end"),
    "side entrance": (side_entrance, "avoids its header"),
    "barrier in a map": (lambda p: p.after.nodes.append(Node(Op.BARRIER, BOOL)), "only a raw kernel"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(p, fault):
    plant, message = FAULTS[fault]
    plant(p)
    with pytest.raises(InvalidProgram, match=message):
        check(p)


def check_operation(op, dtype, operands, value):
    node = Node(op, dtype, tuple(constant(1, operand) for operand in operands), value)
    takes_rows = op in (Op.TRAP, Op.SWEEP, Op.FOLD)
    interface = Interface((), (), False, (), raw=not takes_rows, rows=Rows() if takes_rows else None)
    verify(Program("one", Block(nodes=[node]), interface, Stage.TYPED))


@pytest.mark.parametrize(
    "node",
    [
        (Op.ADD, F32, (F32, F64), None),
        (Op.ADD, F64, (F32, F32), None),
        (Op.ADD, BOOL, (BOOL, BOOL), None),
        (Op.LT, F32, (F32, F32), None),
        (Op.XOR, F32, (F32, F32), None),
        (Op.SQRT, I32, (I32,), None),
        (Op.FMA, F32, (F32, F32), None),
        (Op.SELECT, F32, (I32, F32, F32), None),
        (Op.SELECT, F32, (BOOL, F32, F64), None),
        (Op.CONVERT, BOOL, (F32,), None),
        (Op.CONVERT, np.dtype("f2"), (F32,), None),
        (Op.BITCAST, I64, (F32,), None),
        (Op.LOOKUP, F32, (I32,), np.zeros(2)),
        (Op.LOOKUP, F64, (F32,), np.zeros(2)),
        (Op.MATH, F32, (F32,), (Math.POW, 0)),
        (Op.MATH, F32, (F32, F64), (Math.POW, 0)),
        (Op.MATH, F32, (F32,), (Math.EXP, 1)),
        (Op.MATH, I64, (F32,), (Math.FREXP, 1)),
        (Op.LOAD, F32, (I32,), Memory.GLOBAL),
        (Op.STORE, BOOL, (I32, F32), Memory.GLOBAL),
        (Op.SHUFFLE, F32, (F32, I32), None),
    ],
    ids=lambda node: node[0].name,
)
def test_an_operation_on_the_wrong_types_is_found(node):
    with pytest.raises(InvalidProgram, match="does not fit"):
        check_operation(*node)


@pytest.mark.parametrize("op", [op for op in Op if op not in LEAVES])
def test_no_operation_takes_four_operands(op):
    with pytest.raises(InvalidProgram, match="does not fit"):
        check_operation(op, I64, (I64,) * 4, None)


def test_a_compile_verifies_what_the_front_end_builds(monkeypatch):
    monkeypatch.setattr(ProgramBuilder, "negated", lambda b, x: b.append(Node(Op.NEG, BOOL, (x,))))
    with pytest.raises(InvalidProgram, match="the typed program of flip is invalid"):
        stages(g.map(lambda x: not x, name="flip"), g.f32)


def test_a_compile_verifies_what_expansion_builds(monkeypatch):
    # This library gives the f64 code for f32 operands.
    monkeypatch.setattr(translate, "library_program", lambda function, _: library_program(function, (F64,)))
    with pytest.raises(InvalidProgram, match="the expanded program of grow is invalid"):
        stages(g.map(lambda x: np.exp(x), name="grow"), g.f32)
