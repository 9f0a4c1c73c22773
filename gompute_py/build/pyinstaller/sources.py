"""Finds the source files that a frozen app needs, to show that a bundle is fresh.

A function is compared with its bundle by its bytecode, or else by its source. So the source is needed only if
another version of Python built the bundle.
"""

import sys
from collections.abc import Iterator
from importlib.util import module_from_spec, spec_from_file_location
from types import FunctionType, ModuleType

from gompute_py.api.specs import KernelSpec
from gompute_py.artifacts.bundle import Variant, label_of
from gompute_py.artifacts.lookup import find_staleness, ignoring_bundles, open_module_bundle
from gompute_py.build.exports import import_kernel_module
from gompute_py.build.modules import public_specs, with_training_specs
from gompute_py.core.declaration import Signature
from gompute_py.core.spec import definition_of
from gompute_py.fingerprint.freshness import walk

_SCRIPT = "__gompute_script__"  # under the name `__main__`, a script would run


def examine_bundle(name: str, file: str) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the name and the file of each module whose source a bundle needs, and the bundle's faults."""
    module = _import_script(file) if name == "__main__" else import_kernel_module(name)
    bundle = open_module_bundle(vars(module))
    functions: list[FunctionType] = []
    faults = []
    for key, spec in with_training_specs(public_specs(module)).items():
        definition, variants = definition_of(spec), bundle.kernels.get(key, {}) if bundle else {}
        signatures = definition.bundled_signatures() if variants else []
        if change := find_staleness(variants, definition.builds, signatures):
            faults.append(f"is stale: in {key}, {change}. Build it again with `gompute build`")
            continue
        for signature in signatures:
            if variant := variants.get(label_of(signature)):
                functions += _with_other_bytecode(spec, signature, variant)
    return sorted({(f.__globals__["__name__"], f.__code__.co_filename) for f in functions}), faults


def _import_script(file: str) -> ModuleType:
    found = spec_from_file_location(_SCRIPT, file)
    assert found and found.loader
    module = sys.modules[_SCRIPT] = module_from_spec(found)
    with ignoring_bundles():
        found.loader.exec_module(module)
    return module


def _with_other_bytecode(spec: KernelSpec, signature: Signature, variant: Variant) -> Iterator[FunctionType]:
    """Yield the functions that a fresh kernel reaches, and whose bytecode is not what the bundle recorded."""
    stored, captures = variant.fingerprint, definition_of(spec).builds.captures()
    steps = walk(spec, signature, captures, lambda number, _: stored[number].reads)
    return (owner for then, (owner, now) in zip(stored, steps, strict=True) if now.bytecode != then.bytecode)
