"""Names for kernels that are equal in every process, by which Dask shares work."""

import uuid
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gompute_py.api.specs import KernelSpec
from gompute_py.core.declaration import Declaration, Signature
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.spec import definition_of
from gompute_py.device.parameters import Leaf
from gompute_py.device.reader import Reader
from gompute_py.dispatch.params import flatten
from gompute_py.fingerprint.captures import Captures
from gompute_py.fingerprint.freshness import digest_of
from gompute_py.fingerprint.reach import reach

DIGESTS: WeakKeyDictionary[Captures, str] = WeakKeyDictionary()


def token_of(spec: KernelSpec, signature: Signature | None = None) -> object:
    """Return a token that differs whenever a result may.

    With a signature it covers the parameters' classes, and leaves every argument's value to the caller.
    """
    definition = definition_of(spec)
    if signature is None:
        digest: object = digest_of_spec(spec), _defaults(definition.declaration)
    else:
        parts = definition.summary(signature).fingerprint
        digest = digest_of(parts) if parts else uuid.uuid4().hex
    return definition.constructor, type(definition).__name__, spec.__name__, definition.block_size, digest


def digest_of_spec(spec: KernelSpec) -> str:
    """A kernel that cannot be followed shares its work with no other."""
    with COMPILE_LOCK:
        if (captures := definition_of(spec).snapshot()) not in DIGESTS:
            parts = reach(spec, captures)
            DIGESTS[captures] = digest_of(part for _, part in parts) if parts else uuid.uuid4().hex
        return DIGESTS[captures]


def in_c_order(value: Any) -> Any:
    """Return a value to tokenize. Dask hashes an array as it lies in memory, and so `a` and `a.T` alike."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _defaults(declared: Declaration) -> str:
    """Unlike a constant, a default is read at each call, and may be an array."""
    from dask.base import tokenize  # only Dask asks for a token

    values: list[Any] = []
    for name, value in declared.defaults.items():
        if name in declared.params:
            leaves: list[Leaf] = []
            with suppress(TypeError, ValueError, OverflowError):  # no call can use such a default
                flatten(Reader(), declared.params[name], value, name, leaves)
            values.append((name, [in_c_order(leaf.value) for leaf in leaves]))
        else:
            values.append((name, in_c_order(value)))
    token: str = tokenize(values)
    return token
