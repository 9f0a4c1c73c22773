"""`grad`: the derivatives of a map's results, as another map."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gompute_py.api.kernels import Handle
from gompute_py.api.specs import KernelSpec, Options, callers_scope
from gompute_py.core.declaration import Declaration, read_signature
from gompute_py.core.derived import Derivation, Rule
from gompute_py.core.dtypes import ScalarType, dtype_kind
from gompute_py.core.numbers import whole_number
from gompute_py.core.spec import definition_of
from gompute_py.dispatch.operation import Operation
from gompute_py.ops.derived import write_derived
from gompute_py.ops.map import Map
from gompute_py.ops.writing import passed_inputs


def grad(
    spec: Callable[..., Any],
    /,
    argnums: int | str | Sequence[int | str] = 0,
    *,
    with_value: bool = False,
    name: str | None = None,
    block_size: int | None = None,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make a map that gives the derivatives of another map's results.

    The new map takes the same arguments. For each result in turn, it returns the derivative for each of
    `argnums`, in the dtype of that result. It returns one flat tuple if the results or `argnums` are tuples.
    `name`, `block_size` and `dtypes` are as for `g.map`, and the last two default to those of `spec`.

    Args:
        spec: A map or a plain function, whose results are real floats. Any other spec raises `TypeError`.
        argnums: The argument to differentiate for, or a tuple of them. Each is the position of an input, or
            the name of an input or a parameter, and must be a real float.
        with_value: Whether the tuple starts with the results themselves, which share the derivatives' work.
    """
    if isinstance(spec, Handle):
        raise TypeError(f"g.grad takes a spec, and not the handle {spec!r}. Open a handle on its result")
    source = (
        spec
        if isinstance(spec, KernelSpec)
        else KernelSpec(Map, spec, Options(None, 256, None, callers_scope()))
    )
    if not (operation := definition_of(source)).inlines:
        raise TypeError(
            f"g.grad takes a map of elements, and {source!r} is none. "
            "For a sum or a mean, differentiate its function"
        )
    if not isinstance(with_value, bool):
        raise TypeError(f"with_value must be True or False, not {with_value!r}")
    in_tuple = isinstance(argnums, tuple | list | range)
    named: Any = argnums if in_tuple else [argnums]
    if not named:
        raise ValueError("argnums is empty. Name an input or a parameter")
    targets = tuple(_find_target(operation, each) for each in named)
    if len(set(targets)) < len(targets):
        raise ValueError(f"argnums names an argument twice, in {argnums!r}. Name each once")
    derivation, own = (
        Derivation(Rule.VALUE_AND_GRAD if with_value else Rule.GRAD, targets),
        operation.declaration,
    )
    declaration = Declaration(own.inputs, own.params, own.defaults, None, own.rest, own.unnamed)
    function = write_derived(source, derivation, declaration, passed_inputs(own), in_tuple=in_tuple)
    # A kernel that calls the new map reads its defaults from the function.
    function.__defaults__ = tuple(own.defaults[key] for key in own.inputs if key in own.defaults)
    function.__kwdefaults__ = {key: own.defaults[key] for key in own.params if key in own.defaults}
    name = f"{source.__name__}_grad" if name is None else name
    if dtypes is None:  # The map may also be declared for integers.
        moved = [k for k, key in enumerate(operation.generic) if list(own.inputs).index(key) in targets]
        dtypes = [entry for entry in operation.dtypes if all(dtype_kind(entry[k]) == "f" for k in moved)]
    options = Options(name, operation.block_size if block_size is None else block_size, dtypes, {})
    made = KernelSpec(Map, function, options, None, declaration)
    shown = " and ".join(str(dict(enumerate(own.inputs)).get(target, target)) for target in targets)  # type: ignore[arg-type]
    made.__doc__ = f"The {'value and the ' * with_value}derivative of {source.__name__} for {shown}."
    signature = read_signature(source)
    vars(made).update(
        __module__="gompute_py",
        __qualname__=name,
        __signature__=signature.replace(return_annotation=signature.empty),
    )
    return made


def _find_target(operation: Operation, given: Any) -> int | str:
    """Return an input's position or a parameter's name. An annotation may already rule it out."""
    declared, names = operation.declaration, operation.input_names
    target: int | str
    if isinstance(given, str):
        if given not in names and given not in declared.params:
            known = ", ".join([*names, *declared.params])
            raise ValueError(f"{operation.name} has no argument {given!r}. Its arguments are: {known}")
        target = names.index(given) if given in names else given
    else:
        target = whole_number(given, "argnums")
        target += len(names) * (target < 0 and not declared.rest)
        if target < 0 or (target >= len(names) and not declared.rest):
            raise ValueError(
                f"argnums is {given}, and {operation.name} has {len(names)} input{'s' * (len(names) != 1)}"
            )
    if isinstance(target, str):
        label, kind = target, declared.params[target]
    else:
        label, dtype = list(declared.inputs_of(target + 1).items())[target]
        kind = None if dtype is None else ScalarType(dtype)
    if kind is not None and not (isinstance(kind, ScalarType) and kind.kind == "f"):
        raise TypeError(
            f"{operation.name} has no derivative for {label}, whose annotation is not a real float. "
            "Differentiate for another argument, or change the annotation"
        )
    return target
