import math

import cupy
import numpy as np


def empty_pinned(shape, dtype=float, order="C"):
    size = math.prod(np.atleast_1d(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, cupy.cuda.alloc_pinned_memory(max(1, size)), order=order)
