import pytest

from gpujobs.scheduler.module_constants import set_constants


@pytest.mark.parametrize(
    ("source", "carried"),
    [
        ("", True),
        ("X: Any = 1", True),
        ("A = 2\nX = A * 3", True),
        ("from pathlib import Path\nX = Path('a') / 'b'", True),
        ("X = 1\ndef configure(x):\n global X\n X = x", True),
        ("X = {}\ndef load(values): X.update(values)", True),
        ("X = 1\nif __name__ == '__main__': X = 2", True),
        ("import os\nA = os.getpid()\nX = A + 1", False),
        ("X = 1\nif gpu(): X = 2", False),
        ("X = []\nX.append(gpu())", False),
        ("from devices import *", False),
        ("X = 1\ndef start():\n global X\n X = gpu()\nstart()", False),
        ("X = None\ndef get():\n global X\n if X is None: X = gpu()", False),
        ("X = {}\ndef load():\n global _net\n X['loaded'] = _net = net()", False),
    ],
)
def test_a_constant_is_taken_over_unless_each_process_works_it_out(source, carried):
    names = {"X": "ours"}
    set_constants(names, source.encode(), {"X": "theirs"}, names)
    assert names == {"X": "theirs" if carried else "ours"}
