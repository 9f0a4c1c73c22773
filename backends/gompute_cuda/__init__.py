"""The CUDA backend: PTX from LLVM, loaded and launched through NVIDIA's driver library."""
