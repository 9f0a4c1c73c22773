"""Whether a worker's kernel is the sender's. What a module holds travels by name, and may differ there."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from gompute_py.api.specs import KernelSpec
from gompute_py.core.declaration import Signature
from gompute_py.core.errors import GomputeError
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.spec import definition_of
from gompute_py.fingerprint.code_digests import bytecode_digest, digest
from gompute_py.fingerprint.descriptions import Describer, has_own_code
from gompute_py.fingerprint.freshness import Fingerprint, digest_of, outline
from gompute_py.interop.pickle_by_name import address_of


@dataclass(frozen=True)
class Expected:
    """A module's spec has a fingerprint. Any other brings its constants, but not all its code."""

    fingerprint: Fingerprint = field(compare=False)
    digest: str
    outlines: tuple[tuple[KernelSpec, str | None], ...] = ()  # of the specs in it that go by name
    functions: tuple[tuple[str, str], ...] = ()


def expected_of(spec: KernelSpec, signature: Signature | None) -> Expected:
    if signature and address_of(spec) and (parts := definition_of(spec).summary(signature).fingerprint):
        return Expected(parts, digest_of(parts))
    with COMPILE_LOCK:
        specs = [spec, *(inner for each in definition_of(spec).snapshot().family() for inner in each.inner)]
        named = [each for each in specs if isinstance(each, KernelSpec) and address_of(each)]
        return Expected((), "", tuple((each, _outline(each)) for each in named), tuple(_functions(spec)))


@lru_cache(maxsize=256)
def check_same(spec: KernelSpec, signature: Signature | None, expected: Expected) -> None:
    if signature and expected.fingerprint:
        change = definition_of(spec).builds.change(expected.fingerprint, signature)
    else:
        changed = [each.__name__ for each, sent in expected.outlines if sent not in (None, _outline(each))]
        here = _functions(spec)
        changed += (name for name, _ in set(expected.functions) - set(here) if name in dict(here))
        change = f"{changed[0]} has changed" if changed else None
    if change:
        raise GomputeError(
            f"{spec.__name__} is not the same on this worker: {change}. "
            "Restart the workers, and pass any value that is set at run time as a parameter"
        )


def _outline(spec: KernelSpec) -> str | None:
    with suppress(Exception):  # an object of the user's may raise anything when it is looked at
        return outline(spec, None, definition_of(spec).snapshot())
    return None


def _functions(spec: KernelSpec) -> list[tuple[str, str]]:
    """The name of each function that the kernel names, with a digest of its code and its defaults."""
    return sorted(
        (f"{f.__module__}.{f.__qualname__}", digest((Describer(None).object(f), bytecode_digest(f.__code__))))
        for each in definition_of(spec).snapshot().family()
        for f in each.visited.values()
        if has_own_code(f) and f.__module__ != "__main__"
    )
