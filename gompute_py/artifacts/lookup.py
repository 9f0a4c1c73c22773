"""Finds a spec's code in the bundle beside its module, and decides whether that code may be used."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeAlias

from gompute_py.artifacts.artifact import Artifact
from gompute_py.artifacts.builds import Builds, Summary
from gompute_py.artifacts.bundle import Bundle, Variant, bundle_path, label_of, open_bundle, without_form
from gompute_py.artifacts.container import Unreadable
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import ScalarType
from gompute_py.core.errors import BackendUnavailableError, BrokenBuildError
from gompute_py.core.recipes import AXIS, FOLD, WHERE
from gompute_py.core.targets import Backend, backend_info, gpu_backends
from gompute_py.fingerprint.origins import is_our_scope

Scope: TypeAlias = Mapping[str, Any]  # a module's globals
REQUIRED = "__gompute_requires_bundle__"  # the global that `require_bundle` sets
# This is a context variable because it must cross the import of a user's module, which takes no arguments.
_BUILDING = ContextVar("building", default=False)


class MissingSignatureError(BrokenBuildError):
    """A GPU may run only the bundle's code, and the bundle has none for a call's types."""

    signature: Signature


@contextmanager
def ignoring_bundles() -> Iterator[None]:
    """Act as if there were no bundles, while a module is imported to be built.

    The module may open a strict handle as it is imported, which a stale or missing bundle would prevent.
    """
    token = _BUILDING.set(True)
    try:
        yield
    finally:
        _BUILDING.reset(token)


def constructing_scopes() -> tuple[Scope, ...]:
    """Return the globals of the modules that the spec under construction may belong to.

    The first is the module whose code calls the constructor. If that code is a factory function, the second
    is the module whose top level called the factory.
    """
    frame = inspect.currentframe()
    while frame is not None and is_our_scope(frame.f_globals):
        frame = frame.f_back
    scopes = [] if frame is None else [frame.f_globals]
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is not None and frame.f_globals is not scopes[0]:
        scopes.append(frame.f_globals)
    return tuple(scopes)


def home_of(spec: object, scopes: Sequence[Scope]) -> tuple[Scope, list[str]]:
    """Return the globals of the module that a spec belongs to, and the spec's names there.

    That module is the first of the scopes to hold the spec, so a factory's spec belongs to its caller.
    """
    for scope in scopes:
        if names := [name for name, value in list(scope.items()) if value is spec]:
            return scope, names
    return scopes[0] if scopes else {}, []


def module_name(scope: Scope) -> str:
    """Return a module's name as `gompute build` takes it, even if it is running as the main program."""
    name = getattr(scope.get("__spec__"), "name", None) or scope.get("__name__")
    return str(os.path.splitext(os.path.basename(scope["__file__"]))[0] if name == "__main__" else name)


def open_module_bundle(scope: Scope) -> Bundle | None:
    """Return a module's bundle, or None if it has none.

    Raise BrokenBuildError if the bundle is corrupt, or if it is missing and the module requires it.
    """
    if not isinstance(file := scope.get("__file__"), str):
        if scope.get(REQUIRED):
            raise BrokenBuildError(
                f"{scope.get('__name__')} requires a bundle, and has no file for one to be beside"
            )
        return None
    try:
        bundle = open_bundle(bundle_path(file), scope.get("__loader__"))
        if bundle is None and scope.get(REQUIRED):
            raise Unreadable("is missing, and its module requires it")
    except Unreadable as error:
        raise BrokenBuildError(f"the bundle {bundle_path(file)} {error}. {advise_rebuild(scope)}") from None
    return bundle


def advise_rebuild(scope: Scope, targets: Sequence[str] | None = None, jit: bool = False) -> str:
    """Return a sentence with the command that builds a module's bundle again.

    The command names the targets if they are known. Without them, it would build for the machine at hand.
    """
    command = f"gompute build {module_name(scope)}"
    if targets is None:
        return f"Build it with `{command}`. Name its targets in [tool.gompute], or as that command's options"
    archs = {each: [arch for arch in backend_info(each).archs if arch in targets] for each in Backend}
    options = "".join(f" --{backend} {','.join(names) or 'off'}" for backend, names in archs.items())
    return f"Build it again with `{command}{options}{' --jit' * jit}`"


class BundleLookup:
    """One spec's view of its module's bundle.

    If the bundle is stale or damaged, `fault` says why, and the lookup acts as if there were no bundle.
    """

    def __init__(
        self,
        spec: object,
        suffix: str,
        scopes: Sequence[Scope],
        builds: Builds,
        declared: Sequence[Signature],
    ) -> None:
        """With a `suffix`, this is the view of a spec that is derived from `spec`."""
        self._builds, self._is_derived = builds, bool(suffix)
        self._scope, names = home_of(spec, scopes)
        self._names = [name + suffix for name in names]
        self._bundle: Bundle | None = None
        self._variants: Mapping[str, Variant] = {}
        self._fresh: dict[Signature, Variant | None] = {}
        self.fault: str | None = None
        try:
            self._bundle = None if _BUILDING.get() else open_module_bundle(self._scope)
            if self._bundle is not None:
                kernels = self._bundle.kernels
                self._variants = next((kernels[name] for name in self._names if name in kernels), {})
                self._check(declared)
        except BrokenBuildError as error:
            self._bundle, self._variants, self._fresh, self.fault = None, {}, {}, str(error)
        self._complete = bool(declared) and all(self.variant(signature) for signature in declared)

    def _check(self, declared: Sequence[Signature]) -> None:
        if change := find_staleness(self._variants, self._builds, declared):
            raise BrokenBuildError(f"the bundle {self._path} is stale: {change}. {self._advise_rebuild()}")
        for signature in declared:
            self._adopt(signature, self._variants.get(label_of(signature)))

    def _adopt(self, signature: Signature, variant: Variant | None) -> None:
        self._fresh[signature] = variant
        if variant is not None:
            self._builds.adopt(signature, Summary(variant.fingerprint, variant.entries))

    def _advise_rebuild(self, *more_targets: str) -> str:
        assert self._bundle is not None
        return advise_rebuild(self._scope, (*self._bundle.targets, *more_targets), self._bundle.jit)

    @property
    def _path(self) -> str:
        return bundle_path(self._scope["__file__"])

    def variant(self, signature: Signature) -> Variant | None:
        """Return the bundle's kernel for a signature, or None if that is absent or stale."""
        if signature not in self._fresh:
            variant = self._variants.get(label_of(signature))
            fresh = variant is not None and self._builds.change(variant.fingerprint, signature) is None
            self._adopt(signature, variant if fresh else None)
        return self._fresh[signature]

    def suffixes(self) -> list[str]:
        """Return the suffix of each spec in the bundle that is derived from this one."""
        held = self._bundle.kernels if self._bundle else ()
        return [key.removeprefix(name) for name in self._names for key in held if key.startswith(f"{name}.")]

    @property
    def decides(self) -> bool:
        """Whether a GPU is limited to the bundle's code, because the bundle was built without `jit`."""
        return self._bundle is not None and not self._bundle.jit

    def archs(self, backend: Backend) -> list[str]:
        """Return the archs of a backend that the bundle was built for."""
        return [] if self._bundle is None else self._bundle.archs(backend)

    def omission(self) -> str | None:
        """Return a message if the bundle is meant for GPUs and lacks this kernel, or else None."""
        if self._complete or not (self.decides and any(map(self.archs, gpu_backends()))):
            return None
        if self._variants:
            fix = self._advise_rebuild()
        elif self._is_derived:
            fix = (
                f"To train with it, give {module_name(self._scope)} a public g.grad of it for every input "
                f"that needs a gradient, and every parameter that is a tensor. {self._advise_rebuild()}"
            )
        else:
            module = module_name(self._scope)
            fix = (
                f"Give the spec a public name in {module} (and in its __all__, if any), with "
                f"dtypes=[...] if it is generic. {self._advise_rebuild()}"
            )
        return f"the kernel is not exported in the bundle {self._path}. {fix}"

    def missing_signature(self, signature: Signature) -> str | None:
        """Return a message if the bundle is meant for GPUs and has this kernel only for other types."""
        is_limited = self._variants and self.decides and any(map(self.archs, gpu_backends()))
        return self._describe_missing(signature) if is_limited and not self.variant(signature) else None

    def _describe_missing(self, signature: Signature) -> str:
        plain = label_of(replace(signature, form=""))
        if {AXIS, FOLD, WHERE} & set(signature.form.split()) and plain in self._variants:
            return (
                f"the bundle {self._path} is from a release that had no axis= or where= or .reduce for this "
                "spec, so it lacks the code for them. Build it again"
            )
        held = dict.fromkeys(map(without_form, self._variants))
        fix = "Cast the arguments, or declare these types and build again"
        if any(isinstance(kind, ScalarType) and kind.weak for kind in signature.inputs):
            fix = "A Python number cannot be in dtypes, so cast it, as in g.f32(2.5), or annotate its input"
        return (
            f"the bundle {self._path} has the kernel for ({') and ('.join(held)}), and not for "
            f"({plain}). {fix}, or build with jit = true"
        )

    def admit(self, backend: Backend) -> None:
        """Raise an error if the bundle rules out a GPU backend, which then need not be probed."""
        if self.fault:
            raise BrokenBuildError(self.fault)
        if self.decides and not self.archs(backend):
            raise BackendUnavailableError(f"it is off in the bundle {self._path}")

    def images(self, signature: Signature, backend: Backend, archs: Sequence[str]) -> list[Artifact]:
        """Return the bundle's images for a device that runs these archs, in the order of the archs.

        An empty list means that the device may compile the kernel. If it may not, raise BrokenBuildError.
        """
        variant, bundle, info = self.variant(signature), self._bundle, backend_info(backend)
        if bundle is None:
            return []
        found = [bundle.artifact(variant, arch) for arch in archs if variant and arch in variant.images]
        found = [image for image in found if info.suits_system(image.code)]
        if found or not info.is_gpu or not self.decides:
            return found
        if variant is None:
            error = MissingSignatureError(self._describe_missing(signature))
            error.signature = signature
            raise error
        built = ",".join(self.archs(backend))
        raise BrokenBuildError(
            f"the bundle {self._path} has no image for {archs[0]}, only for {built}. "
            + self._advise_rebuild(archs[0])
        )


def find_staleness(
    variants: Mapping[str, Variant], builds: Builds, declared: Sequence[Signature], portable: bool = False
) -> str | None:
    """Describe what has changed in a kernel since its variants were built, or return None.

    A kernel that has only gained a signature is still fresh.
    """
    held = [signature for signature in declared if label_of(signature) in variants]
    if variants and not held:
        return "the kernel's declared types have changed"
    changes = (builds.change(variants[label_of(s)].fingerprint, s, portable) for s in held)
    return next(filter(None, changes), None)
