"""The CPU backend: a SIMD loop, loaded in process and spread over a thread pool."""
