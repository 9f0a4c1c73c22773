"""The HIP backend: an HSACO from LLVM and a linker, loaded and launched through hip-python."""

from gompute_py.core.targets import BackendInfo

# The oldest arch comes first.
HIP_ARCHS = (
    *("gfx900", "gfx902", "gfx904", "gfx906", "gfx908", "gfx909", "gfx90a", "gfx90c", "gfx942", "gfx950"),
    *("gfx1010", "gfx1011", "gfx1012", "gfx1013"),
    *("gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    *("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
    *("gfx1200", "gfx1201"),
)


def _unreachable_gpu() -> str | None:
    from gompute_hip.presence import gpu_without_binding

    return "AMD GPU" if gpu_without_binding() else None


def _find_image_defect(image: bytes) -> str | None:
    from gompute_hip.revision import find_defect

    return find_defect(image)


INFO = BackendInfo(
    is_gpu=True,
    archs=HIP_ARCHS,
    arch_prefix="gfx",
    example_archs=("gfx1100", "gfx942"),
    dlpack_devices=(10,),
    default_stream=0,
    stream_classes=("ihipStream_t",),
    unreachable_gpu=_unreachable_gpu,
    find_image_defect=_find_image_defect,
    out_of_memory_code=2,  # hipErrorOutOfMemory
    distributions=("hip-python",),
    binding_packages=("rocm.bindings", "rocm.bindings.util"),
)
