"""Hides the real CuPy from every process that a test with the fixture `gpus` starts."""

import sys

from tests.cupy_on_host.without_cupy import finders

sys.meta_path[:] = finders()
