"""Translates and compiles a spec on demand, and keeps the results.

The kernel cache is tried first, because translating imports numba, which takes most of a second.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from gompute_py.artifacts import cache
from gompute_py.artifacts.artifact import Artifact
from gompute_py.artifacts.bundle import label_of
from gompute_py.core.declaration import Signature
from gompute_py.core.derived import find_derivation
from gompute_py.core.errors import CompileError
from gompute_py.core.interrupts import import_uninterrupted, with_few_collections
from gompute_py.core.locks import COMPILE_LOCK
from gompute_py.core.spec import Spec, definition_of
from gompute_py.core.targets import Target, backend_info, backend_module
from gompute_py.fingerprint import freshness
from gompute_py.fingerprint.captures import Captures, Reads, Recorder
from gompute_py.fingerprint.freshness import Fingerprint, Part, Untraceable
from gompute_py.ir.program import Entry, Program, Stage


@dataclass(frozen=True)
class Summary:
    """The part of a translation that the cache and bundles keep.

    The fingerprint is empty if none could be taken, and then the kernel is never cached.
    """

    fingerprint: Fingerprint
    entries: tuple[Entry, ...]


def _translate(spec: Spec, signature: Signature, recorder: Recorder, stage: Stage) -> Program:
    """Run the front end, whose first use imports numba."""
    try:
        import_uninterrupted("gompute_py.frontend.translate")
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"{spec.__name__}({label_of(signature)}) is in no bundle, and compiling it needs the package "
            f"{package}. Install that, or declare these types and build the bundle again",
            name=error.name,
        ) from error
    from gompute_py.frontend.translate import translate

    return with_few_collections(partial(translate, spec, signature, recorder, stage))


def compile_program(program: Program, target: Target) -> Artifact:
    """Run a target's compiler, which needs neither the spec nor numba."""
    compiler = backend_module(target.backend, "compiler")
    artifact: Artifact = with_few_collections(partial(compiler.build, program, target.arch))
    return artifact


class Builds:
    """A spec's program for each signature, and its artifact for each signature and target."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._has_dependents = False  # whether a derived spec has a kernel that was built from its snapshot
        self._programs: dict[Signature, Program] = {}
        # Each part of a fingerprint with its object, or the reason why no fingerprint could be taken.
        self._traces: dict[Signature, list[tuple[Any, Part]] | str] = {}
        self._summaries: dict[Signature, Summary] = {}
        self._bundled: dict[Signature, Summary] = {}
        self._compiled: dict[tuple[Signature, Target], Artifact] = {}
        self._cached: dict[tuple[Signature, Target], Artifact] = {}

    def captures(self) -> Captures:
        """Return the spec's snapshot of its constants, which the first call of this method takes."""
        definition = definition_of(self._spec)
        with COMPILE_LOCK:
            if definition.captures is None and (source := self._source()):
                source.captures()  # A derivative and its values must come from the same constants.
            captures: Captures = definition.captures or Captures(self._spec)
            definition.captures = captures
            return captures

    def _source(self) -> "Builds | None":
        """Return the builds of the spec that this one is derived from, if it is."""
        found = find_derivation(definition_of(self._spec).function)
        return found and definition_of(found[0]).builds

    def drop_unused_captures(self) -> None:
        """Drop a snapshot that no kernel was built from, so that the user can fix a helper and try again."""
        definition = definition_of(self._spec)
        # An unpickled spec has a subclass of Captures, which holds its sender's values and must stay.
        if (
            not (self._summaries or self._bundled or self._has_dependents)
            and type(definition.captures) is Captures
        ):
            definition.captures = None
            if source := self._source():
                source.drop_unused_captures()

    def program(self, signature: Signature) -> Program:
        """Return the spec's IR for a signature, and translate the function if need be."""
        with COMPILE_LOCK:
            if signature not in self._programs:
                self._translate(signature)
            return self._programs[signature]

    def typed_program(self, signature: Signature) -> Program:
        """Return the spec's IR as it is before the math functions are expanded. It is not kept."""
        with COMPILE_LOCK:
            return _translate(self._spec, signature, Recorder(self.captures(), {}), Stage.TYPED)

    def obstacles(self, signature: Signature) -> list[str]:
        """Return the text of each error that keeps the spec from compiling. This is no first use of it."""
        import_uninterrupted("gompute_py.frontend.translate")
        from gompute_py.frontend.translate import find_obstacles

        with COMPILE_LOCK:
            captures = definition_of(self._spec).captures or Captures(self._spec)
            return find_obstacles(self._spec, signature, Recorder(captures, {}))

    def _translate(self, signature: Signature) -> None:
        captures, parts = self.captures(), []
        reads: Reads = {}
        try:
            program = _translate(self._spec, signature, Recorder(captures, reads), Stage.EXPANDED)
        except CompileError as error:
            self.drop_unused_captures()
            raise error.with_traceback(None) from None
        try:
            self._traces[signature] = parts = freshness.take_fingerprint(
                self._spec, signature, captures, reads
            )
        except Exception as error:  # an object of the user's may raise anything when it is looked at
            self._traces[signature] = str(error)
        self._summaries[signature] = summary = Summary(tuple(part for _, part in parts), program.entries)
        self._programs[signature] = program
        if source := self._source():
            source._has_dependents = True  # noqa: SLF001
        if parts and (key := self._summary_key(signature)):
            cache.store(key, f"{self._label(signature)}: fingerprint", summary)

    def portable_fingerprint(self, signature: Signature) -> Fingerprint:
        """Return a fingerprint that other versions of Python can check too, or raise Untraceable."""
        self.program(signature)
        if isinstance(trace := self._traces[signature], str):
            raise Untraceable(trace)
        return freshness.add_source_digests(trace)

    def change(self, stored: Fingerprint, signature: Signature, portable: bool = False) -> str | None:
        """Describe what has changed since the `stored` fingerprint was taken, or return None."""
        with COMPILE_LOCK:
            try:
                return freshness.find_change(stored, self._spec, signature, self.captures(), portable)
            except Exception as error:  # an object of the user's may raise anything when it is looked at
                return f"what it reaches cannot be compared ({error!r})"

    def adopt(self, signature: Signature, summary: Summary) -> None:
        """Keep a bundle's summary, which the caller has found to be fresh."""
        self._bundled.setdefault(signature, summary)

    def knows(self, signature: Signature) -> bool:
        """Return whether a summary for this signature is already in memory."""
        return signature in self._summaries or signature in self._bundled

    def summary(self, signature: Signature) -> Summary:
        """Return the bundle's summary, or else our own. Raise CompileError if the function is invalid."""
        return self._bundled.get(signature) or self._own_summary(signature)

    def _own_summary(self, signature: Signature) -> Summary:
        """Return a summary from the cache or from a new translation.

        A bundle's summary may come from another Python or release, so it cannot be part of a cache key.
        """
        with COMPILE_LOCK:
            if signature not in self._summaries:
                found = (key := self._summary_key(signature)) and cache.load(key, Summary)
                if found and self.change(found[0].fingerprint, signature) is None:
                    self._summaries[signature] = found[0]
                else:
                    self._translate(signature)
            return self._summaries[signature]

    def compiled(self, signature: Signature, target: Target) -> Artifact:
        """Return an artifact that was compiled in this process, and so has its LLVM IR and its assembly."""
        with COMPILE_LOCK:
            if (signature, target) not in self._compiled:
                self._compiled[signature, target] = compile_program(self.program(signature), target)
            return self._compiled[signature, target]

    def artifact(self, signature: Signature, target: Target) -> Artifact:
        """Return an artifact from the cache, or else compile one and store it there."""
        with COMPILE_LOCK:
            if (signature, target) not in self._cached:
                found = (key := self._code_key(signature, target)) and cache.load_artifact(key)
                if not found:
                    found = self.compiled(signature, target)
                    # Compiling has translated the function, and only that fingerprint describes this code.
                    if key := self._code_key(signature, target):
                        cache.store_artifact(key, f"{self._label(signature)}: {target.arch}", found)
                self._cached[signature, target] = found
            return self._cached[signature, target]

    def _label(self, signature: Signature) -> str:
        return f"{self._spec.__name__}({label_of(signature)})"

    def _summary_key(self, signature: Signature) -> tuple[str, ...] | None:
        if cache.folder() is not None:
            with suppress(Exception):  # an object of the user's may raise anything when it is looked at
                outline = freshness.outline(self._spec, signature, self.captures())
                return "summary", self._spec.__name__, outline
        return None

    def _code_key(self, signature: Signature, target: Target) -> tuple[str, ...] | None:
        if cache.folder() is None or not (parts := self._own_summary(signature).fingerprint):
            return None
        return "code", self._spec.__name__, freshness.digest_of(parts), target_key(target)


def target_key(target: Target) -> str:
    """Return the text that stands for a target in a cache key."""
    return backend_info(target.backend).cache_key(target.arch)
