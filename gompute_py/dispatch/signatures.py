"""The signatures for which a spec is compiled: those that it declares, and those that a user names."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gompute_py.artifacts.builds import Summary
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import DType, ScalarType, type_of_number
from gompute_py.core.errors import CompileError
from gompute_py.core.params import ConstantType, ParamType, is_concrete, is_constant
from gompute_py.core.recipes import as_tuple
from gompute_py.core.records import input_type_named
from gompute_py.core.spec import Definition
from gompute_py.plan.values import peek


class TypedDefinition(Definition, ABC):
    """A definition with its `dtypes=`. It is the part of an `Operation` that chooses signatures."""

    has_elements = True  # whether running it again, on any part of its inputs, changes nothing
    forms: tuple[str, ...] = ()  # those that a call may need, beside that of its declared signature

    def __init__(self, definition: Definition, dtypes: Iterable[Any] | None) -> None:
        super().__init__(definition.function, definition.name, definition.declaration, definition.recipe)
        self.dtypes = [self.generic_dtypes(as_tuple(entry)) for entry in dtypes or ()]
        self._refused: set[Signature] = set()  # those with flags that did not compile

    @abstractmethod
    def summary(self, signature: Signature) -> Summary:
        """Return what a kernel of this signature takes and gives, or raise CompileError."""

    @property
    def input_names(self) -> list[str]:
        """The names of the arguments that a caller passes by position."""
        return list(self.declaration.inputs)

    @property
    def input_dtypes(self) -> dict[int, DType | None]:
        """The annotated dtype of the input at each position, or None if it has none."""
        return {k: self.declaration.inputs.get(name) for k, name in enumerate(self.input_names)}

    @property
    def generic(self) -> list[str]:
        """The inputs that `dtypes` gives a type. A string stays as its default has it."""
        inputs, defaults = self.declaration.inputs, self.declaration.defaults
        return [name for name in inputs if inputs[name] is None and type(defaults.get(name)) is not str]

    def generic_dtypes(self, given: Sequence[Any]) -> tuple[DType, ...]:
        """Return one dtype for each generic input, from as many names or from one for them all."""
        if not self.generic:
            raise TypeError(f"{self.name} has an annotation on every input, so it takes no dtypes")
        if len(given) not in (1, len(self.generic)):
            raise TypeError(
                f"{self.name} needs one dtype, or one each for {', '.join(self.generic)}, not {len(given)}"
            )
        return tuple(map(input_type_named, given)) * (len(self.generic) // len(given))

    def _type_of_default(self, name: str) -> ScalarType | ConstantType | None:
        default = self.declaration.defaults.get(name, ...)
        return ConstantType(default) if is_constant(default) else type_of_number(default)

    def param_types(self) -> dict[str, ParamType]:
        """Return each parameter's annotated type or, if it has none, that of its default."""
        return {name: kind or self._type_of_default(name) for name, kind in self.declaration.params.items()}

    def untyped_params(self) -> list[str]:
        return [name for name, kind in self.param_types().items() if not is_concrete(kind)]

    def signature(self, dtypes: Sequence[DType]) -> Signature:
        chosen = self.declaration.inputs | dict(zip(self.generic, dtypes, strict=True))
        inputs = (
            ConstantType(self.declaration.defaults[name]) if dtype is None else ScalarType(dtype)
            for name, dtype in chosen.items()
        )
        return Signature(tuple(inputs), tuple(self.param_types().values()))

    def with_defaults(self, signature: Signature) -> Signature:
        """Return the signature of the same call, if it leaves out every argument that has a default."""
        declared = self.declaration

        def types(
            names: Iterable[str], kinds: Iterable[Any], annotations: Mapping[str, Any]
        ) -> tuple[Any, ...]:
            defaults = (self._type_of_default(name) for name in names)
            return tuple(
                default if default and (annotation is None or isinstance(default, ConstantType)) else kind
                for default, kind, annotation in zip(defaults, kinds, annotations.values(), strict=True)
            )

        if not self.has_elements or not declared.defaults:
            return signature
        inputs = types(declared.inputs, signature.inputs, declared.inputs)
        params = types(declared.params, signature.params, declared.params)
        return replace(signature, inputs=inputs, params=params)

    def _settled(self, signature: Signature) -> Signature:
        """Return a signature, with its flags fixed at their defaults if it is known not to compile."""
        if signature not in self._refused:
            return signature
        declared, flags = self.declaration, self.flags_among(self.declaration.defaults)
        inputs, params = (
            tuple(
                ConstantType(flags[name]) if name in flags else kind for name, kind in zip(*side, strict=True)
            )
            for side in ((declared.inputs, signature.inputs), (declared.params, signature.params))
        )
        return replace(signature, inputs=inputs, params=params)

    def declared_signatures(self) -> list[Signature]:
        """Return the signatures that can be built before any call."""
        choices = self.dtypes if self.generic else [()]
        if self.untyped_params() or self.declaration.rest:
            return []
        return [self._settled(self.signature(dtypes)) for dtypes in dict.fromkeys(choices)]

    def settle(self, signature: Signature) -> Signature:
        """Return the signature that is compiled for this one, whose flags may have to be constants."""
        if self.flags_among(self.declaration.defaults):
            self.compiles(signature)
        return self._settled(signature)

    def forms_of(self, signature: Signature) -> Sequence[str]:
        return self.forms

    def bundled_signatures(self) -> list[Signature]:
        """Return the declared signatures and those of calls that take all the defaults, in every form."""
        declared = [self.settle(signature) for signature in self.declared_signatures()]
        plain = [*declared, *(self.settle(self.with_defaults(s)) for s in declared)]
        others = [replace(signature, form=form) for signature in plain for form in self.forms_of(signature)]
        return list(dict.fromkeys(plain + others))

    def choose_signature(self, dtypes: Sequence[Any]) -> Signature:
        """Return the signature that a user means by these dtypes, or by none if the spec has just one."""
        if untyped := self.untyped_params():
            raise TypeError(f"{self.name}: the parameter {untyped[0]} needs an annotation to be built ahead")
        if dtypes:
            return self.settle(self.signature(self.generic_dtypes(dtypes)))
        if len(declared := self.declared_signatures()) != 1:
            raise TypeError(
                f"{self.name} is generic in {', '.join(self.generic)}. Name a dtype, such as g.f32"
            )
        return self.settle(declared[0])

    def flags_among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that become constants if the kernel does not compile with them as variables.

        Those are Python's bools, and its integers where the default is one, as in `full_output=False`.
        """
        defaults = self.declaration.defaults
        kinds = {name: type(peek(value)) for name, value in values.items()}
        return {
            name: values[name]
            for name, kind in kinds.items()
            if kind is bool or kind is type(defaults.get(name)) is int
        }

    def compiles(self, signature: Signature) -> bool:
        if signature not in self._refused:
            try:
                self.summary(signature)
            except CompileError:
                self._refused.add(signature)
        return signature not in self._refused
