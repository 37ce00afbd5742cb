"""The CUDA path: kernels from csrc/transfer, compiled and launched through CuPy."""
