"""The command `show`, which lists what a bundle holds. It runs none of the user's code."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from zipimport import zipimporter

from gompute_py.artifacts.bundle import SUFFIX, Bundle, Variant, bundle_path, open_bundle, without_form
from gompute_py.artifacts.container import Unreadable
from gompute_py.build.modules import locate_module
from gompute_py.build.project import enter_project
from gompute_py.core.targets import Backend


def show(arguments: Namespace) -> int:
    if not (sources := arguments.sources or enter_project().modules):
        raise ValueError(
            f"name a module, a {SUFFIX} file or a wheel, or list modules = [...] in [tool.gompute]"
        )
    failed, gap = False, ""
    for path, loader in (found for source in sources for found in _find_bundles(source)):
        try:
            if (bundle := open_bundle(path, loader)) is None:
                raise Unreadable("is missing")
        except Unreadable as error:
            print(f"gompute: error: {path} {error}. `gompute build` writes a new one", file=sys.stderr)
            failed = True
        else:
            print(gap + path, *_describe(bundle), sep="\n", flush=True)
            gap = "\n"
    return int(failed)


def _find_bundles(source: str) -> list[tuple[str, Any]]:
    """Return the path of each bundle that an argument stands for, and the loader that `open_bundle` needs."""
    if source.endswith(SUFFIX):
        return [(source, None)]
    if source.endswith(".whl"):
        from gompute_py.build.wheels import PACKING_ADVICE, open_wheel  # other commands skip its imports

        with open_wheel(Path(source)) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(SUFFIX))
        if not names:
            raise ValueError(f"{source} holds no bundle. {PACKING_ADVICE}")
        return [(os.path.join(source, *name.split("/")), zipimporter(source)) for name in names]
    enter_project()
    spec = locate_module(source)
    if not (spec.has_location and spec.origin):
        raise ValueError(f"{source} has no file for a bundle to be beside. Name the module with the kernels")
    return [(bundle_path(spec.origin), spec.loader)]


def _describe(bundle: Bundle) -> Iterator[str]:
    """Yield the lines of a table of the kernels, of a table of the targets, and of the totals."""
    rows = [("kernel", "signature", "bytes", "")]
    for name, kernel in bundle.kernels.items():
        forms: dict[str, list[Variant]] = {}
        for label, variant in kernel.items():
            forms.setdefault(without_form(label), []).append(variant)
        for label, variants in forms.items():
            lacking = [target for target in bundle.targets if any(target not in v.images for v in variants)]
            note = f"no code for {', '.join(lacking)}" if lacking else ""
            rows.append((name, f"({label})", _format_size(variants, bundle.targets), note))
    yield from ("", *_format_table(rows))

    variants = [variant for kernel in bundle.kernels.values() for variant in kernel.values()]
    backends = {arch: str(backend) for backend in Backend for arch in bundle.archs(backend)}
    backends |= {
        target: "unknown" for target in bundle.targets if target not in backends
    }  # a later release's
    rows = [("backend", "target", "bytes", "")]
    rows += ((backend, target, _format_size(variants, [target]), "") for target, backend in backends.items())
    rows += ((str(backend), "off", "", "") for backend in Backend if not bundle.archs(backend))
    yield from ("", *_format_table(rows))
    yield f"\n  {_format_size(variants, bundle.targets)} bytes of code, jit = {str(bundle.jit).lower()}"


def _format_size(variants: Iterable[Variant], targets: Sequence[str]) -> str:
    """Add up some images. A bundle stores equal images once, so they count once."""
    places = {place for variant in variants for arch, place in variant.images.items() if arch in targets}
    return f"{sum(size for _, size in places):,}"


def _format_table(rows: Sequence[tuple[str, str, str, str]]) -> list[str]:
    """Line up rows that each have two names, a number and a note."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        f"  {first:{widths[0]}}  {second:{widths[1]}}  {number:>{widths[2]}}  {note}".rstrip()
        for first, second, number, note in rows
    ]
