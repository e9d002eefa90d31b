import os
import subprocess
import sys
from types import MappingProxyType

import numpy as np
import pytest

from gpujobs.scheduler.fingerprints import Fingerprinter

SOURCE = """
import functools, pathlib, re, threading
NAMES, LOCK, UNUSED = {"alpha", "beta", "gamma"}, threading.Lock(), 1
class Scale:
    factor = 2
    def __call__(self, x):
        return x * self.factor
@functools.cache
def helper(x):
    return Scale()(x) if x else helper(1)
def f(x, where=pathlib.Path("a"), *, pattern=re.compile("b")):
    with LOCK:
        return [helper(x) for name in NAMES if name in {"alpha", "omega"}]
"""


def digest(value):
    return Fingerprinter([value], fixed=False)(value)


def digest_of(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return digest(namespace["f"])


def test_a_digest_is_the_same_in_other_processes():
    script = f"{SOURCE}\nfrom {Fingerprinter.__module__} import *\nprint(Fingerprinter([f], False)(f).hex())"
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert (
        len({subprocess.check_output([sys.executable, "-c", script], env=each) for each in environments}) == 1
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("factor = 2", "factor = 3"),
        ("x * self", "x + self"),
        ("helper(1)", "helper(2)"),
        ('"gamma"', '"delta"'),
    ],
)
def test_a_change_to_anything_that_the_function_uses_counts(old, new):
    assert digest_of(SOURCE.replace(old, new)) != digest_of(SOURCE)


def test_comments_line_numbers_and_unused_globals_do_not_count():
    assert digest_of("# note\n\n" + SOURCE.replace("Lock(), 1", "Lock(), 2")) == digest_of(SOURCE)


def test_values_that_only_look_alike_differ():
    zeros = np.zeros(4, "i4")
    values = [1, 1.0, True, "1", b"1", (1,), [1], {1}, {1: None}, ((1,), 2), (1, (2,)), np.int64(1)]
    values += [zeros, zeros.view("f4"), zeros.reshape(2, 2), zeros + 1]
    assert len({digest(value) for value in values}) == len(values)


@pytest.mark.parametrize(
    "form", [MappingProxyType, dict.keys, dict.values, dict.items, lambda each: memoryview(bytes(each))]
)
def test_what_only_cloudpickle_can_send_counts_by_its_content(form):
    assert digest(form({1: 1})) == digest(form({1: 1})) != digest(form({2: 2}))


def test_a_functions_attributes_count():
    assert digest_of(SOURCE + "f.scale = 1") != digest_of(SOURCE + "f.scale = 2")
