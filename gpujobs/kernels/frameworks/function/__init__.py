"""Plain functions of NumPy or CuPy arrays."""
