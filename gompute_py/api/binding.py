"""A spec on one device: starting there, and the path of a call that no shortcut takes."""

from functools import cache
from typing import Any

from gompute_py.api.definition import Definition
from gompute_py.core.artifact import Artifact
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import U32
from gompute_py.core.errors import BrokenBuildError, DriverError
from gompute_py.core.program import Block, Interface, KernelFault, Node, Op, Program, Return
from gompute_py.core.targets import Backend, Target
from gompute_py.runtime.backend import Loaded, compiler_for, driver_for


@cache
def _probe(target: Target) -> Artifact:
    """A copy, which shows that code can be built and loaded when a spec has no signature yet."""
    entry = Block(exit=Return((Node(Op.INPUT, U32, value=(0, 0)),)))
    interface = Interface((U32,), (U32,), False, (), can_fail=False, operations=0, has_loops=False)
    return compiler_for(target.backend).build(Program("probe", entry, interface), target.arch)


class Binding:
    def __init__(self, definition: Definition, backend: Backend, index: int) -> None:
        """Raises BackendUnavailableError if there is no such GPU, and BrokenBuildError if it cannot start."""
        self._definition = definition
        self._loaded: dict[Signature, Loaded] = {}
        definition.captures()
        signatures = definition.declared_signatures()
        for signature in signatures:
            definition.program(signature)  # a function that does not compile is no backend's fault
        try:
            self.device = driver_for(backend).open_device(index)
            self._target = Target(backend, self.device.arch)
            try:
                for signature in signatures:
                    self.load(signature)
                if not signatures and backend != Backend.CPU:
                    self.device.load(_probe(self._target))
            except BaseException:
                self.device.close()
                raise
        except DriverError as error:
            raise BrokenBuildError(str(error)) from error

    def load(self, signature: Signature) -> Loaded:
        if signature not in self._loaded:
            self._loaded.setdefault(
                signature, self.device.load(self._definition.artifact(signature, self._target))
            )
        return self._loaded[signature]

    def call(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any], allocate: bool) -> Any:
        try:
            return self._definition.call(self, inputs, out, params, allocate)
        except KernelFault as error:
            raise error.fault.exception(self._definition.name) from None
