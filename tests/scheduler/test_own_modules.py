import os
import subprocess
import sys
from pathlib import Path


def test_what_pip_put_on_the_pythonpath_is_not_the_users_own():
    Path("library-1.dist-info").mkdir()
    Path("library-1.dist-info/RECORD").write_text("library/core.py,sha256=a,1\nsix.py,,\n../../bin/tool,,\n")
    paths = [
        os.path.abspath(name) for name in ("library/core.py", "six.py", "library_of_mine/a.py", "net.py")
    ]
    code = f"from gpujobs.scheduler.own_modules import is_own; print(*map(is_own, {paths}))"
    found = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "."}, text=True
    )
    assert found.split() == ["False", "False", "True", "True"]
