"""A spec on one device: starting there, and the path of a call that no shortcut takes."""

from functools import cache
from typing import Any

from gompute_py.api.calls import bind
from gompute_py.api.definition import Definition
from gompute_py.core.artifact import Artifact
from gompute_py.core.declaration import Signature
from gompute_py.core.dtypes import U32, Array, short_name
from gompute_py.core.errors import BrokenBuildError, DriverError
from gompute_py.core.program import Block, Fault, Interface, Node, Op, Program, Return
from gompute_py.core.slots import pack
from gompute_py.core.targets import Backend, Target
from gompute_py.runtime.arrays import broadcast_shape, checked_outputs, make_job, new_outputs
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
        self._loaded: dict[Signature, tuple[Loaded, Interface]] = {}
        definition.captures()
        signatures = definition.declared_signatures()
        for signature in signatures:
            definition.program(signature)  # a function that does not compile is no backend's fault
        try:
            self.device = driver_for(backend).open_device(index)
            self._target = Target(backend, self.device.arch)
            try:
                for signature in signatures:
                    self._load(signature)
                if not signatures and backend != Backend.CPU:
                    self.device.load(_probe(self._target))
            except BaseException:
                self.device.close()
                raise
        except DriverError as error:
            raise BrokenBuildError(str(error)) from error

    def _load(self, signature: Signature) -> tuple[Loaded, Interface]:
        if signature not in self._loaded:
            artifact = self._definition.artifact(signature, self._target)
            self._loaded.setdefault(signature, (self.device.load(artifact), artifact._interface))
        return self._loaded[signature]

    def call(self, inputs: tuple[Any, ...], out: Any, params: dict[str, Any], allocate: bool) -> Any:
        definition, name = self._definition, self._definition.name
        call = bind(name, definition.declaration, inputs, params)
        loaded, interface = self._load(call.signature)
        arrays = list(call.arrays.values())

        if out is not None:
            outputs = checked_outputs(out, interface.outputs, name)
        else:
            outputs = [] if allocate else self._in_place(inputs, interface)
        shape = broadcast_shape(call.arrays, outputs, name)
        block = pack(interface.slots, call.leaves)
        fresh = not outputs
        outputs = outputs or new_outputs(shape, interface.outputs, arrays)

        if outputs[0].size:
            job = make_job(arrays, outputs, block, definition.block_size, fresh)
            if fault := loaded.run(job):
                raise Fault(fault).exception(name)
            if len(inputs) == len(arrays) == len(call.signature.inputs):
                loaded.remember(job, {key: (call.first_leaves[key], value) for key, value in params.items()})
        if not fresh:
            outputs = list(out) if isinstance(out, tuple) else [out]
        return tuple(outputs) if interface.returns_tuple else outputs[0]

    def _in_place(self, inputs: tuple[Any, ...], interface: Interface) -> list[Array]:
        name, names = self._definition.name, list(self._definition.declaration.inputs)
        if len(names) != 1 or len(inputs) != 1 or len(interface.outputs) != 1:
            raise TypeError(f"{name}: run() works in place only with one input and one output. Pass out=")
        (result,), given = interface.outputs, getattr(inputs[0], "dtype", None)
        if given is not None and given != result:
            raise TypeError(
                f"{name} gives {short_name(result)}, which cannot replace {given} in place. Pass out="
            )
        if isinstance(inputs[0], tuple):
            raise TypeError(f"{name}: {names[0]} is a tuple, which cannot change in place. Pass an array")
        return checked_outputs(inputs[0], interface.outputs, name, names[0])
