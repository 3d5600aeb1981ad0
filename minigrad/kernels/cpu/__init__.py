"""CPU code: LLVM for kernels, matrix products and attention, and NumPy for the rest."""
