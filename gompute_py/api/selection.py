"""How `AutoKernel` chooses a backend."""

from gompute_py.artifacts.lookup import MissingSignatureError
from gompute_py.core import settings
from gompute_py.core.declaration import Signature
from gompute_py.core.errors import BackendUnavailableError, BrokenBuildError
from gompute_py.core.targets import Backend, gpu_backends
from gompute_py.dispatch.dispatcher import Dispatcher, warn_broken
from gompute_py.dispatch.operation import Operation


def _acceptable(require: object) -> list[Backend]:
    if require is None:
        return list(Backend)
    if not isinstance(require, str) or require not in ("gpu", *Backend):
        error = ValueError if isinstance(require, str) else TypeError
        raise error(f"require must be one of gpu, {', '.join(Backend)}, not {require!r}")
    return gpu_backends() if require == "gpu" else [Backend(require)]


class CpuFallback:
    """Takes the calls on host arrays for which the bundle gives an `AutoKernel`'s GPU no code."""

    def __init__(self, gpu: Dispatcher) -> None:
        self._gpu = gpu
        self._cpu: Dispatcher | None = None
        self._warned: set[Signature] = set()

    def take_over(self, error: MissingSignatureError) -> Dispatcher:
        """Warn once for each signature, and return the CPU's dispatcher."""
        gpu, operation = self._gpu, self._gpu.operation
        if error.signature not in self._warned:
            warn_broken(
                f"{operation.name} cannot run this call on {gpu.backend}: {error}. Running on cpu instead."
            )
            self._warned.add(error.signature)
        self._cpu = self._cpu or gpu.open_on_cpu()
        return self._cpu


def select(
    operation: Operation, strict: bool, require: str | None
) -> tuple[Dispatcher, CpuFallback | None, str]:
    """Return the dispatcher of the first backend that starts, its fallback if any, and the explanation."""
    order, acceptable = settings.probe_order(), _acceptable(require)
    strict = settings.strict_forced() or strict
    settings.thread_count()  # a bad value should not wait for a machine with no GPU to be noticed

    reasons = dict.fromkeys(order, "not tried: an earlier backend was chosen")
    reasons |= {
        backend: f"not tried: require={str(require)!r}" for backend in order if backend not in acceptable
    }
    reasons |= {
        backend: "not tried: GOMPUTE_BACKENDS leaves it out" for backend in Backend if backend not in order
    }

    def explanation() -> str:
        return "\n".join(f"{backend}: {reason}" for backend, reason in reasons.items())

    bundle, broken = operation.check_and_find_bundle(), []
    if bundle.fault:
        broken.append(f"{operation.name}: {bundle.fault}.")
        if strict:
            raise BrokenBuildError(broken[0])
    for backend in (backend for backend in order if backend in acceptable):
        try:
            dispatcher = Dispatcher(operation, backend, 0, bundle, strict)
        except BackendUnavailableError as error:
            reasons[backend] = f"unavailable: {error}"
        except BrokenBuildError as error:
            reasons[backend] = f"broken: {error}"
            if str(error) != bundle.fault:
                broken.append(f"{operation.name} cannot start on {backend}: {error}.")
            if strict:
                raise BrokenBuildError(broken[0]) from error.__cause__
        else:
            reasons[backend] = f"chosen: {dispatcher.device.description}"
            try:
                # The machines that the bundle is meant for would fail, so CI must, though it has no GPU.
                if strict and (omission := bundle.omission()):
                    raise BrokenBuildError(f"{operation.name} could not start on a GPU: {omission}.")
                if broken:
                    afresh = ", compiled afresh" if bundle.fault else ""
                    warn_broken(f"{' '.join(broken)} Running on {backend} instead{afresh}.")
            except BaseException:  # a warning may be an error too
                dispatcher.device.close()
                raise
            may_fall_back = not strict and Backend.CPU in set(order).intersection(acceptable) - {backend}
            return dispatcher, CpuFallback(dispatcher) if may_fall_back else None, explanation()
    raise BackendUnavailableError(f"{operation.name} has no backend that it may use:\n{explanation()}")
