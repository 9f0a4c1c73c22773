"""Writes the function of a spec that is made from other specs, which the front end inlines like a user's."""

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from gompute_py.core.declaration import Declaration


def passed_inputs(declaration: Declaration) -> list[str]:
    """Return the arguments with which a function passes on all of its inputs."""
    return [*declaration.inputs, *([f"*{declaration.rest[0]}"] if declaration.rest else [])]


def passed_params(declaration: Declaration) -> list[str]:
    return [f"{name}={name}" for name in declaration.params]


def write_function(
    name: str, file: str, declaration: Declaration, body: Sequence[str], namespace: dict[str, Any]
) -> FunctionType:
    """Return a function with these arguments, lines and globals. Fingerprints record only its globals."""
    header = [*passed_inputs(declaration), *["*"] * bool(declaration.params and not declaration.rest)]
    lines = [f"def {name}({', '.join([*header, *declaration.params])}):", *(f"    {line}" for line in body)]
    exec(compile("\n".join(lines), file, "exec"), namespace)
    function: FunctionType = namespace[name]
    return function
