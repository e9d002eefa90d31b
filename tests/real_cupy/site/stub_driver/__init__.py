"""A CUDA driver that runs no kernel, under the real CuPy and the real NVRTC.

Every argument, dtype rule and shape is checked by CuPy itself, and every kernel is compiled. Device memory is
the host's, so copies carry their values, but whatever a kernel would have written stays 0. A call that has no
stub reaches CUDA's real runtime, which finds no driver and raises.
"""
