"""How an entry point reaches its arrays' elements, one at a time or a group at a time.

Each operand has its own way, which is the same in every thread of a launch. It is *wide* if each of its
groups is one aligned access. Otherwise it repeats an element, or is read or written element by element.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from llvmlite import ir

from gompute_py.codegen.emit import INT64, IRValue, Word
from gompute_py.codegen.fold_tree import Parts, load_element, store_element
from gompute_py.codegen.gpu.arguments import EntryPoint
from gompute_py.codegen.gpu.convention import REPEATED
from gompute_py.codegen.gpu.groups import element_of, group_type, groups_of, rotated, unset_groups
from gompute_py.codegen.gpu.loops import carried_loop
from gompute_py.codegen.operations import counted_value
from gompute_py.ir.layout import axis_words, can_count

_INT128 = ir.IntType(128)


class Operands:
    """The arrays that lie as the layout says. If they `are_lanes`, they are flat arrays of accumulators."""

    def __init__(self, kernel: EntryPoint, are_lanes: bool = False) -> None:
        self._kernel, self._code, self._convention = kernel, kernel.code, kernel.convention
        self._dtypes, self._lanes = kernel.convention.elements, kernel.convention.lanes
        self._arrays, self._are_lanes = kernel.arrays[: len(self._dtypes)], are_lanes
        self._inputs = range(len(kernel.interface.inputs))
        self._outputs = range(len(self._inputs), len(self._dtypes))
        self._has_one_axis, self._patterns = kernel.word(0).equals(1), kernel.word(self._convention.patterns)

    def are_flat(self) -> Word:
        """Return whether all are wide along one axis, for groups that start at the first element."""
        excess = [self._excess(k, self._kernel.begin) for k in range(len(self._dtypes))]
        are_contiguous = self._patterns.equals(2 ** len(excess) - 1)
        return self._has_one_axis & are_contiguous & reduce(operator.or_, excess).equals(0)

    def find_wide(self, first: Word) -> list[Word]:
        """Return whether each operand is wide, for groups that start at this element."""
        return [self._patterns.bit(k) & self._excess(k, first).equals(0) for k in range(len(self._dtypes))]

    def find_first(self) -> Word:
        """Return where the groups should start.

        If no flat array starts on a boundary, as in `x[1:] += 1`, that is at the last array's next one.
        """
        begin, size = self._kernel.begin, self._dtypes[-1].itemsize
        skipped = (self._code.word(0) - self._flat_address(-1, begin).address() // size) % self._lanes
        skips = self._has_one_axis & ~any_of(self.find_wide(begin))
        return skips.pick((begin + skipped).min(self._kernel.end), begin)

    def _excess(self, k: int, index: Word) -> Word:
        return self._flat_address(k, index).address() % self._group_bytes(k)

    def _group_bytes(self, k: int) -> int:
        return self._lanes * self._dtypes[k].itemsize

    # Addresses.

    def _flat_address(self, k: int, index: Word) -> Word:
        return self._arrays[k] + index * self._dtypes[k].itemsize

    def _position(self, index: Word) -> list[Word]:
        """Return an element's position along each axis, which takes fewer registers than every address."""
        if self._are_lanes:
            return [index]
        code, kernel, convention = self._code, self._kernel, self._convention

        def split(axis: int, index: Word) -> list[IRValue]:
            whole = [index.value, *[INT64(0)] * (convention.max_rank - 1 - axis)]
            if len(whole) == 1:
                return whole

            def divided() -> list[IRValue]:
                reciprocal = kernel.word(convention.first_reciprocal + axis)
                outer, inner = _divide(index, self._axis_word(axis, 0), reciprocal)
                return [inner.value, *split(axis + 1, outer)]

            return code.either(kernel.word(0) > axis + 1, divided, whole)

        return list(map(code.word, split(0, index)))

    def _address(self, k: int, position: Sequence[Word]) -> Word:
        if self._are_lanes:
            return self._flat_address(k, position[0])
        offsets = (steps * self._axis_word(axis, 1 + k) for axis, steps in enumerate(position))
        return self._arrays[k] + reduce(operator.add, offsets)

    def _axis_word(self, axis: int, number: int) -> Word:
        return self._kernel.word(1 + axis * axis_words(len(self._kernel.arrays)) + number)

    def addresses(self, index: Word) -> list[Word]:
        """Return the address of each operand's element at an index."""
        position = self._position(index)
        return [self._address(k, position) for k in range(len(self._dtypes))]

    # Single elements.

    def map_element(self, index: Word, function: Callable[[Parts], Parts]) -> Parts:
        """Apply a function to the inputs at an index. Store its results in any outputs, and return them."""
        position = self._position(index)
        results = function([part for k in self._inputs for part in self._load_one(k, position)])
        addresses = [self._address(k, position) for k in self._outputs]
        if addresses:
            store_element(addresses, self._dtypes[len(self._inputs) :], self._code.word(0), results)
        return results

    def _load_one(self, k: int, position: Sequence[Word]) -> Parts:
        address = self._address(k, position)
        from_memory = partial(load_element, [address], [self._dtypes[k]], self._code.word(0))
        if self._are_lanes or not can_count(self._dtypes[k]):
            return from_memory()
        counted = counted_value(self._code.b, address.address().value, self._dtypes[k])
        return self._code.either(self._arrays[k].address() >= 0, from_memory, [counted])

    # Groups.

    def load_flat_groups(self, index: Word) -> list[IRValue]:
        """Return each input's group that starts at an index, given that the operands `are_flat`."""
        return [self._load_wide(k, self._flat_address(k, index)) for k in self._inputs]

    def store_flat_groups(self, index: Word, groups: list[IRValue]) -> None:
        for k, group in zip(self._outputs, groups, strict=True):
            self._flat_address(k, index).store(self._code.word(group), self._group_bytes(k))

    def _load_wide(self, k: int, address: Word) -> IRValue:
        return address.load(group_type(self._dtypes[k], self._lanes), self._group_bytes(k)).value

    def load_groups(self, wide: Sequence[Word], index: Word) -> list[IRValue]:
        """Return each input's group that starts at an index, given which operands are wide."""
        code, lanes, start = self._code, self._lanes, self._position(index)
        repeats = [self._patterns.bit(REPEATED + k) for k in self._inputs]
        narrow = [~(wide[k] | repeats[k]) for k in self._inputs]

        def at_once(k: int) -> IRValue:
            dtype, unset = self._dtypes[k], unset_groups([self._dtypes[k]], lanes)
            loaded = code.either(wide[k], lambda: [self._load_wide(k, self._address(k, start))], unset)
            return code.either(
                repeats[k], lambda: groups_of(code, [self._load_one(k, start)] * lanes, [dtype]), loaded
            )[0]

        def add_element(at: Word, groups: list[IRValue]) -> list[IRValue]:
            position = self._position(at)

            def added(k: int) -> list[IRValue]:
                return [rotated(code, groups[k], lanes, self._load_one(k, position))]

            return [code.either(narrow[k], partial(added, k), [groups[k]])[0] for k in self._inputs]

        if not (groups := [at_once(k) for k in self._inputs]):
            return groups
        return carried_loop(code, index, any_of(narrow).pick(index + lanes, index), add_element, groups)

    def store_groups(self, wide: Sequence[Word], index: Word, groups: list[IRValue]) -> None:
        """Store each output's group that starts at an index."""
        code, lanes, outputs = self._code, self._lanes, self._outputs
        if not outputs:
            return

        def store_first(at: Word, groups: list[IRValue]) -> list[IRValue]:
            position = self._position(at)
            for k, group in zip(outputs, groups, strict=True):
                address = self._address(k, position)
                with code.when(wide[k] & at.equals(index)):
                    address.store(code.word(group), self._group_bytes(k))
                with code.when(~wide[k]):
                    store_element(
                        [address], [self._dtypes[k]], code.word(0), element_of(code, [group], lanes, 0)
                    )
            return [rotated(code, group, lanes) for group in groups]

        # A wide output is stored whole in the first pass.
        carried_loop(
            code, index, index + any_of([~wide[k] for k in outputs]).pick(lanes, 1), store_first, groups
        )


def any_of(conditions: Sequence[Word]) -> Word:
    return reduce(operator.or_, conditions)


def _divide(index: Word, extent: Word, reciprocal: Word) -> tuple[Word, Word]:
    """Return a quotient and a remainder by multiplying, since a GPU has no instruction that divides integers.

    The reciprocal is under 2**63 / extent by at most 1, and the index is under 2**63. So the estimate is the
    quotient, or one less.
    """
    product = (index * 2).cast("zext", _INT128) * reciprocal.cast("zext", _INT128)
    estimate = (product // 2**64).cast("trunc", INT64)
    rest = index - estimate * extent
    is_short = rest >= extent
    return is_short.pick(estimate + 1, estimate), is_short.pick(rest - extent, rest)
