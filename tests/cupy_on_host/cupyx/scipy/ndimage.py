"""SciPy's filters, for device arrays."""

from functools import partial

from cupy._array import call
from scipy import ndimage


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return partial(call, getattr(ndimage, name))
