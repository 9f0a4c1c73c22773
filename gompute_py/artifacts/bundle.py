"""Reads and encodes bundles. A bundle is one file that holds a module's kernels for several targets.

docs/bundle-format.md describes the format.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gompute_py.artifacts import container
from gompute_py.artifacts.artifact import Artifact, stored_artifact
from gompute_py.artifacts.container import Unreadable
from gompute_py.artifacts.records import from_json, to_json
from gompute_py.core.declaration import Signature
from gompute_py.core.params import EnumType, ParamType, StructType
from gompute_py.core.recipes import AGAIN, AXIS, EDGE, FOLD, UPDATE, WHERE
from gompute_py.core.targets import Backend, backend_info
from gompute_py.fingerprint.freshness import Fingerprint
from gompute_py.ir.program import Entry

SUFFIX = ".gompute"
_FORM = re.compile(rf"(^|; )({AGAIN}|{AXIS}|{EDGE}|{FOLD}|{UPDATE}|{WHERE})[\w ]*$")


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel at one signature, with the place of its code for each target."""

    fingerprint: Fingerprint
    entries: tuple[Entry, ...]
    images: dict[str, tuple[int, int]]  # by target, the offset and the length of its code


@dataclass(frozen=True)
class Index:
    """The table of contents of a bundle, which is stored as JSON."""

    targets: tuple[str, ...]
    jit: bool
    kernels: dict[str, dict[str, Variant]]  # by attribute name, then by signature


class Bundle:
    """A bundle that has been read and checked."""

    def __init__(self, index: Any, code: bytes) -> None:
        """Take the index and the code that `container.read` returned. Raise Unreadable if they disagree."""
        parsed = from_json(Index, index)
        self.targets, self.jit, self.kernels = parsed.targets, parsed.jit, parsed.kernels
        self._code = code
        self._artifacts: dict[tuple[Variant, str], Artifact] = {}
        for variant in (variant for kernel in self.kernels.values() for variant in kernel.values()):
            inside = all(0 <= start < start + size <= len(code) for start, size in variant.images.values())
            if not (inside and variant.entries and variant.fingerprint):
                raise Unreadable("is corrupt: its index lists code that it does not hold")

    def archs(self, backend: Backend) -> list[str]:
        return [target for target in self.targets if target in backend_info(backend).archs]

    def artifact(self, variant: Variant, target: str) -> Artifact:
        start, size = variant.images[target]
        made = stored_artifact(target, self._code[start : start + size], variant.entries)
        return self._artifacts.setdefault((variant, target), made)


def encode_bundle(
    targets: Iterable[str],
    jit: bool,
    kernels: Mapping[str, Mapping[str, tuple[Fingerprint, tuple[Entry, ...], Sequence[Artifact]]]],
) -> bytes:
    """Return a bundle's bytes. The same kernels give the same bytes, in whatever order they come."""
    code = bytearray()
    places: dict[bytes, tuple[int, int]] = {}
    listed: dict[str, dict[str, Variant]] = {}
    for name in sorted(kernels):
        for label, (fingerprint, entries, artifacts) in sorted(kernels[name].items()):
            for artifact in sorted(artifacts, key=lambda artifact: artifact.target):
                if artifact.code not in places:
                    places[artifact.code] = len(code), len(artifact.code)
                    code += artifact.code
            images = {artifact.target: places[artifact.code] for artifact in artifacts}
            listed.setdefault(name, {})[label] = Variant(fingerprint, entries, images)
    return container.pack(to_json(Index(tuple(sorted(targets)), jit, listed)), bytes(code))


def label_of(signature: Signature) -> str:
    """Return the text that names a signature in a bundle, such as "f32, f32; float, (i32, enum)".

    Two classes with the same fields share a label. The fingerprint tells them apart.
    """
    sides = (", ".join(map(_type_label, side)) for side in (signature.inputs, signature.params))
    return "; ".join(filter(None, (*sides, signature.form)))


def without_form(label: str) -> str:
    """Return the label of the signature that a user declared, given that of any of its forms."""
    return _FORM.sub("", label)


def _type_label(kind: ParamType) -> str:
    if isinstance(kind, StructType):
        return f"({', '.join(map(_type_label, kind.items))})"
    return "enum" if isinstance(kind, EnumType) else str(kind)


def bundle_path(module_file: str) -> str:
    """Return the path of the bundle that belongs beside a module's file."""
    return os.path.splitext(module_file)[0] + SUFFIX


_OPENED: dict[str, tuple[object, Bundle]] = {}  # by path, each with the file's status when it was read


def open_bundle(path: str, loader: Any = None) -> Bundle | None:
    """Return the bundle at a path, or None if there is no such file. Raise Unreadable if it is damaged.

    If the module's `loader` imports from a zip file, the bundle is read from that file.
    """
    try:
        status = os.stat(getattr(loader, "archive", path))
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if path not in _OPENED or _OPENED[path][0] != stamp:
            parts = _read_from_archive(loader, path) if hasattr(loader, "archive") else container.read(path)
            _OPENED[path] = stamp, Bundle(*parts)
        return _OPENED[path][1]
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):
            raise Unreadable("is a link to nothing") from None
        return None
    except OSError as error:
        raise Unreadable(f"cannot be read ({error.strerror})") from None


def _read_from_archive(loader: Any, path: str) -> tuple[Any, bytes]:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(loader.archive) as archive:
            member = archive.getinfo(os.path.relpath(path, loader.archive).replace(os.sep, "/"))
            with archive.open(member) as file:
                return container.read_file_object(file, member.file_size)
    except KeyError:
        raise FileNotFoundError(path) from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise Unreadable(f"is corrupt: {error}") from None
