"""`fuse`: several specs as one loop."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from gompute_py.api.specs import KernelSpec, Options, callers_scope, inherit_dtypes
from gompute_py.core.declaration import Declaration, read_signature
from gompute_py.core.derived import FUSED_FILE
from gompute_py.core.params import ParamType
from gompute_py.core.recipes import as_tuple
from gompute_py.core.spec import definition_of
from gompute_py.device.parameters import Leaf
from gompute_py.device.reader import Reader
from gompute_py.dispatch.params import flatten
from gompute_py.ops.map import Map
from gompute_py.ops.writing import passed_inputs, passed_params, write_function


def fuse(
    *stages: Callable[..., Any],
    name: str | None = None,
    block_size: int = 256,
    dtypes: Iterable[Any] | None = None,
) -> KernelSpec:
    """Make one spec that runs several stages in a single loop, with no array between them.

    Each stage's results are the next stage's inputs. The new spec takes the first stage's inputs and the
    parameters of every stage. Stages that name the same parameter share its value. `name`, `block_size` and
    `dtypes` are as for `g.map`.

    Args:
        *stages: Maps or plain functions, with at most one spec of another kind. That one may be a row kernel
            or a stencil in any position, or a reduction, a scan, a bincount or a histogram at the end. Any
            other arrangement raises `TypeError`.
    """
    if not stages:
        raise TypeError("fuse needs at least one spec")
    scope = callers_scope()
    specs = [
        s if isinstance(s, KernelSpec) else KernelSpec(Map, s, Options(None, 256, None, scope))
        for s in stages
    ]
    # The one stage that is no map gives its kind and its recipe to the whole.
    place = next((k for k, spec in enumerate(specs) if not definition_of(spec).inlines), len(specs) - 1)
    main, before, after = definition_of(specs[place]), specs[:place], specs[place + 1 :]
    misplaced = [] if main.fusable and (main.is_stage or not after) else [specs[place]]
    if misplaced := misplaced + [spec for spec in after if not definition_of(spec).inlines]:
        raise TypeError(
            f"<gompute_py.{definition_of(misplaced[0]).constructor} {misplaced[0].__name__}> cannot be fused "
            "there. Stages are maps, with at most one row kernel or stencil among them, or else one "
            "reduction or scan at the end"
        )
    plain = Options(main.name, 256, None, {})
    stage = specs[place] if main.is_stage else KernelSpec(Map, main.function, plain, None, main.declaration)
    maps = [*before, stage, *after]

    declaration = _merged(maps)
    recipe = main.fused_recipe(
        declaration if before else None, definition_of(after[-1]).declaration if after else None
    )
    options = Options(
        "_".join(spec.__name__ for spec in specs) if name is None else name, block_size, dtypes, {}
    )
    fused = KernelSpec(
        type(main),
        _chained(maps, declaration),
        inherit_dtypes(options, specs[0]),
        recipe,
        declaration,
    )
    fused.__doc__ = f"One loop that applies {', then '.join(spec.__name__ for spec in specs)}."
    vars(fused).update(
        __module__="gompute_py", __qualname__=fused.__name__, __signature__=_signature(maps, declaration)
    )
    return fused


def _signature(maps: list[KernelSpec], declaration: Declaration) -> inspect.Signature:
    """Return each argument as the first stage to name it has it, with the default that all agree on."""
    named = dict(read_signature(maps[0]).parameters)
    for spec in maps[::-1]:
        named |= {
            name: read_signature(spec).parameters[name] for name in definition_of(spec).declaration.params
        }
    return inspect.Signature(
        [
            named[name].replace(default=declaration.defaults.get(name, inspect.Parameter.empty))
            for name in (*declaration.inputs, *(declaration.rest or ())[:1], *declaration.params)
        ]
    )


def _merged(maps: list[KernelSpec]) -> Declaration:
    first = definition_of(maps[0]).declaration
    params: dict[str, ParamType] = {}
    defaults = {name: value for name, value in first.defaults.items() if name in first.inputs}
    for name in dict.fromkeys(name for spec in maps for name in definition_of(spec).declaration.params):
        users = [
            definition_of(spec).declaration for spec in maps if name in definition_of(spec).declaration.params
        ]
        kinds = {user.params[name] for user in users} - {None}
        if name in first.inputs or len(kinds) > 1:
            raise TypeError(f"the stages disagree about what {name} is. Rename it in one of them")
        params[name] = kinds.pop() if kinds and all(user.params[name] for user in users) else None
        # With no default that all agree on, the caller must choose.
        values = [user.defaults[name] for user in users if name in user.defaults]
        if len(values) == len(users) and all(_agree(value, values[0]) for value in values):
            defaults[name] = values[0]
    return Declaration(first.inputs, params, defaults, None, first.rest, first.unnamed)


def _agree(first: Any, second: Any) -> bool:
    """A repr would round a table and leave out its middle, so the bits are compared."""

    def facts(value: Any) -> Any:
        leaves: list[Leaf] = []
        kind = flatten(Reader(), None, value, "", leaves)
        return type(value), kind, [np.asarray(leaf.value).tobytes() for leaf in leaves]

    with suppress(TypeError, ValueError, OverflowError):
        return first is second or bool(facts(first) == facts(second))
    return type(first) is type(second) and isinstance(first, int | list) and first == second


def _chained(maps: list[KernelSpec], declaration: Declaration) -> Any:
    """Return a function that calls each stage in turn."""
    lines, namespace = [], {f"__stage{k}": spec for k, spec in enumerate(maps)}
    for k, spec in enumerate(maps):
        inputs = ["*__spread(__result)"] if k else passed_inputs(declaration)
        lines.append(
            f"__result = __stage{k}({', '.join(inputs + passed_params(definition_of(spec).declaration))})"
        )
    body = [*lines, "return __result"]
    return write_function("fused", FUSED_FILE, declaration, body, {"__spread": as_tuple, **namespace})
