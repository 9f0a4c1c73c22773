"""The forms of a map: plain, under a mask, and as a fold from the left."""

from gompute_py.core.dtypes import BOOL, DType
from gompute_py.core.recipes import FOLD
from gompute_py.frontend import tables
from gompute_py.frontend.accumulators import nodes_of, numbers_of
from gompute_py.frontend.builder import RowFacts
from gompute_py.frontend.casts import convert
from gompute_py.frontend.interpreter import Interpreter
from gompute_py.frontend.programs.elements import build_element, close_map, input_leaves
from gompute_py.frontend.programs.library import library_program
from gompute_py.frontend.programs.passes import Built, Sweeps, close_program, interpret
from gompute_py.frontend.results import strengthened
from gompute_py.frontend.rows import model
from gompute_py.frontend.values import Struct, Value, is_tuple, items_of
from gompute_py.ir.program import Fault, Node, Op, Program


def close_form(built: Built) -> Program:
    """Return a map's program in the form that its signature names. The plain one gives the others' types."""
    plain = close_map(built)
    if not built.signature.form:
        return plain
    inputs, outputs = plain.interface.inputs, plain.interface.outputs
    if built.signature.form == FOLD:
        build, inputs = _build_fold, (inputs[1], inputs[0], BOOL)
    else:
        build, inputs = _build_masked, (*inputs, BOOL, *outputs)
    b, result = interpret(built.environment, library_program, lambda b: build(built, inputs, b))
    return close_program(b, built.definition.name, inputs, result)


def _element(built: Built, b: Interpreter, columns: list[Value]) -> list[Node]:
    result = build_element(built.definition, built.signature, b, columns)
    return nodes_of(items_of(strengthened(b, result)))


def _build_masked(built: Built, dtypes: tuple[DType, ...], b: Interpreter) -> Value:
    """Compute an element only if the mask has it. Otherwise give what the outputs held."""
    leaves, count = input_leaves(b, dtypes), len(built.signature.column_dtypes)
    mask, *olds = leaves[count:]
    parts = b.either(mask.node, lambda: _element(built, b, leaves[:count]), lambda: nodes_of(olds))
    results = numbers_of(parts, dtypes[count + 1 :])
    return Struct(tuple, tuple(results)) if is_tuple(built.result) else results[0]


def _build_fold(built: Built, dtypes: tuple[DType, ...], b: Interpreter) -> Value:
    """Fold each row. The operands are the row, a total to start from, a row of the mask, and the output.

    The launch's words are the length, whether there is a total to start from, whether there is a mask, and
    whether to store every total or only the last.
    """
    item_type, total_type, _ = dtypes
    b.rows = RowFacts(len(dtypes) + 1, Sweeps(b))
    length, (has_seed, has_mask, runs) = (
        model.word(b, 0),
        (b.op(Op.NE, model.word(b, k), 0) for k in (1, 2, 3)),
    )
    row, seed = model.operand(b, 0, item_type, [length]), model.operand(b, 1, total_type, [])
    mask, output = model.operand(b, 2, BOOL, [length]), model.operand(b, 3, total_type, [length])
    zero = b.constant(0, length.dtype)

    def store(at: Node, total: list[Node]) -> list[Node]:
        tables.store(b, tables.addresses(b, output, [at]), numbers_of(total, [total_type])[0])
        return []

    def step(at: Node, state: list[Node]) -> list[Node]:
        has_total, *total = state

        def folded() -> list[Node]:
            item = tables.element_at(b, row, at)
            return b.either(
                has_total,
                lambda: _element(built, b, [*numbers_of(total, [total_type]), item]),
                lambda: convert(b, item, total_type).parts,
            )

        (is_taken,) = b.either(
            has_mask, lambda: tables.element_at(b, mask, at).parts, lambda: [b.constant(True, BOOL)]
        )
        total = b.either(is_taken, folded, lambda: total)
        b.either(runs, lambda: store(at, total), list)
        return [b.op(Op.OR, has_total, is_taken), *total]

    (model_total,) = input_leaves(b, [total_type])
    start = b.either(
        has_seed,
        lambda: tables.element_at(b, seed).parts,
        lambda: [b.constant(0, part.dtype) for part in model_total.parts],
    )
    has_total, *total = b.repeat(length, step, [has_seed, *start])
    b.trap_if(b.negated(b.op(Op.OR, has_total, runs)), Fault.NO_START)
    b.either(runs, list, lambda: store(zero, total))
    return model_total
