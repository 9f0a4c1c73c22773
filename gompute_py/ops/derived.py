"""The specs that are derived from a map or a reduction: its derivatives, and its parameters as inputs.

torch and JAX run these behind the scenes. A bundle holds each under the name of its source and a suffix.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, TypeGuard

import numpy as np

from gompute_py.api.specs import KernelSpec, Options
from gompute_py.core.declaration import Declaration, Signature
from gompute_py.core.derived import DERIVED_FILE, DIVISOR, Derivation, Rule, derived_result
from gompute_py.core.dtypes import F32, WEAK_INT, DType, ScalarType, parts_of
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.numbers import cast_array
from gompute_py.core.params import ParamType
from gompute_py.core.recipes import as_tuple, unchanged
from gompute_py.core.spec import Spec, definition_of
from gompute_py.device.parameters import pack
from gompute_py.device.reader import Reader
from gompute_py.dispatch.operation import Operation
from gompute_py.ir.evaluation import evaluate
from gompute_py.ops.writing import passed_params, write_function

_OF_ELEMENTS = Rule.GRAD, Rule.VALUE_AND_GRAD, Rule.PULLBACK  # These give a map, even for a reduction.


def write_derived(
    source: Spec,
    derivation: Derivation,
    declaration: Declaration,
    inputs: Sequence[str],
    weights: Sequence[str] = (),
    in_tuple: bool = False,
) -> FunctionType:
    """Return a derived spec's function. It passes these `inputs` to its source, with every parameter."""
    own = definition_of(source).declaration
    divisor = DIVISOR if DIVISOR in declaration.params.keys() - own.params.keys() else "1"
    arguments = ["__source", "__rule", "__argnums", f"({''.join(f'{name}, ' for name in weights)})", divisor]
    result = f"__derived({', '.join([*arguments, *inputs, *passed_params(own)])})"
    # A fingerprint records these globals by their names, and not the code.
    namespace = {"__source": source, "__rule": str(derivation.rule), "__argnums": derivation.targets}
    namespace |= {"__derived": derived_result, "__arrange": as_tuple if in_tuple else unchanged}
    return write_function("derived", DERIVED_FILE, declaration, [f"return __arrange({result})"], namespace)


class Derivable(Operation):
    """An operation whose function gives a result for each element, so that torch and JAX can trace a call."""

    averages = False  # whether a result is the mean of the elements that it combines, and not their sum

    @property
    @abstractmethod
    def map_kind(self) -> type[Operation]:
        """The class of a map's operation, which this module cannot import."""

    @cached_property
    def _derived(self) -> dict[tuple[Derivation, int, int], KernelSpec]:
        return {}

    @cached_property
    def memory(self) -> dict[Any, Any]:
        """What the adapters for torch and JAX have worked out for its calls."""
        return {}

    def derive(self, derivation: Derivation, inputs: int, weights: int = 0) -> KernelSpec:
        """Return the derived spec for a call with so many inputs.

        The `weights` follow those. With `Rule.VALUE`, the targets are parameters that follow them instead.
        """
        if (key := (derivation, inputs, weights)) not in self._derived:
            with COMPILE_LOCK:
                self._derived.setdefault(key, self._make_derived(*key))
        return self._derived[key]

    def _make_derived(self, derivation: Derivation, count: int, weights: int) -> KernelSpec:
        own, is_value = self.declaration, derivation.rule is Rule.VALUE
        given = enumerate(own.inputs_of(count).items())
        inputs = {name if name.isidentifier() else f"__input{k}": dtype for k, (name, dtype) in given}
        weighted = [f"__weight{count + k}" for k in range(weights)]
        moved = list(map(str, derivation.targets)) if is_value else []
        added = {DIVISOR: WEAK_INT} if self.averages and derivation.rule is Rule.PULLBACK else {}
        declaration = Declaration(
            inputs | {name: _exact_dtype(own.params[name]) for name in moved} | dict.fromkeys(weighted),
            {name: kind for name, kind in own.params.items() if name not in moved} | added,
            {name: value for name, value in own.defaults.items() if name not in moved},
            None,
        )
        function = write_derived(self.spec, derivation, declaration, list(inputs), weighted)
        dtypes = list(self._derived_dtypes(derivation, weights))
        options = Options(f"{self.name}.{derivation}", self.block_size, dtypes, {})
        kind, recipe = (self.map_kind, None) if derivation.rule in _OF_ELEMENTS else (type(self), self.recipe)
        derived = definition_of(spec := KernelSpec(kind, function, options, recipe, declaration))
        owner, suffix = self.bundled_as
        derived.scopes, derived.bundled_as = self.scopes, (owner, f"{suffix}.{derivation}")
        return spec

    def _derived_dtypes(self, derivation: Derivation, weights: int) -> Iterator[tuple[DType, ...]]:
        """Yield a derived spec's `dtypes`, which follow from the signatures that this one declares."""
        for signature in self.declared_signatures():
            kinds = self._kinds_in(signature)
            floats = [kind.dtype for kind in signature.inputs if _is_float(kind)] or [F32]
            targets = [kinds[target] for target in derivation.targets]
            if not all(map(_is_float, targets)):
                continue
            if derivation.rule is Rule.PULLBACK:
                added = list(as_tuple(self.result_dtypes(signature, False)))
            else:
                added = [floats[0] if kind.weak else kind.dtype for kind in targets]
            if len(added) == weights or derivation.rule is Rule.VALUE:
                yield *(kinds[self.input_names.index(name)].dtype for name in self.generic), *added

    def _kinds_in(self, signature: Signature) -> dict[int | str, Any]:
        return {
            **dict(enumerate(signature.inputs)),
            **dict(zip(self.declaration.params, signature.params, strict=True)),
        }

    # Bundles.

    def training_specs(self, targets: Sequence[int | str]) -> list[KernelSpec]:
        """Return the specs that a forward and a backward pass run, if these arguments need a gradient."""
        count, specs = len(self.input_names), []
        if inputs := tuple(sorted({k for k in targets if isinstance(k, int)})):
            results = as_tuple(self.result_dtypes(self.declared_signatures()[0], False))
            specs.append(self.derive(Derivation(Rule.PULLBACK, inputs), count, len(results)))
        if params := tuple(name for name in self.declaration.params if name in targets):
            forward = self.derive(Derivation(Rule.VALUE, params), count)
            positions = [*inputs, *range(count, count + len(params))]
            specs += [forward, *derivable_of(forward).training_specs(positions)]
        return specs

    @cached_property
    def _bundled_pullbacks(self) -> list[tuple[int, ...]]:
        start = f".{Rule.PULLBACK}("
        listed = (s.removeprefix(start)[:-1] for s in self.find_bundle().suffixes() if s.startswith(start))
        return sorted((tuple(map(int, each.split(","))) for each in listed), key=len)

    def bundled_targets(self, targets: tuple[int, ...]) -> tuple[int, ...]:
        """Return the fewest inputs that include these and have a pullback in the bundle, or else these."""
        for held in self._bundled_pullbacks:
            if set(held) >= set(targets):
                return held
        return targets

    # Plain Python.

    def evaluate_derived(
        self, derivation: Any, inputs: tuple[Any, ...], weights: tuple[Any, ...], params: dict[str, Any]
    ) -> Any:
        """Run the function, for its prints and exceptions, and then interpret the derivative's program."""
        value = self.evaluate(inputs, params)
        if derivation.rule is Rule.VALUE:
            return value
        derived = definition_of(self.derive(derivation, len(inputs), len(weights)))
        return _interpret(derived, (*inputs, *weights), params)


def derivable_of(spec: KernelSpec) -> Derivable:
    operation = definition_of(spec)
    assert isinstance(operation, Derivable)
    return operation


def _exact_dtype(kind: ParamType) -> DType | None:
    """Return the dtype of an integer parameter. As an input, it then refuses a value that might wrap."""
    return kind.dtype if isinstance(kind, ScalarType) and not kind.weak and kind.kind in "iu" else None


def _is_float(kind: Any) -> TypeGuard[ScalarType]:
    return isinstance(kind, ScalarType) and kind.kind == "f"


def _interpret(operation: Operation, inputs: tuple[Any, ...], params: Mapping[str, Any]) -> Any:
    reader = Reader()  # It owns the memory of the numbers that it reads.
    arguments = operation.bind(reader, inputs, None, params)
    interface = (program := operation.program(arguments.signature)).interface
    views = zip(arguments.operands(interface), interface.inputs, strict=True)
    block = b"".join(
        (number % 256**size).to_bytes(size, "little")
        for size, number in pack(interface.slots, arguments.leaves)
    )
    slots = {}
    for slot in interface.slots:
        slots[slot], block = np.frombuffer(block, slot.dtype, 1), block[slot.dtype.itemsize :]
    parts = evaluate(program, [cast_array(view.array(), dtype).reshape(1) for view, dtype in views], slots)
    results = [np.array(x, parts_of(d)[0]).view(d)[()] for x, d in zip(parts, interface.outputs, strict=True)]
    return tuple(results) if interface.returns_tuple else results[0]
