"""The HIP backend: an HSACO from LLVM and a linker, loaded and launched through hip-python."""
