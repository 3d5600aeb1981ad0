"""GPU code: CUDA C++ for kernels and indexing, and cuBLAS for matrix products."""
