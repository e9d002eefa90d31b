import os
from pathlib import Path

from gpujobs.scheduler.own_modules import is_own


def test_what_pip_put_on_the_path_is_not_the_users_own(monkeypatch):
    Path("library-1.dist-info").mkdir()
    Path("library-1.dist-info/RECORD").write_text("library/core.py,sha256=a,1\nsix.py,,\n../../bin/tool,,\n")
    monkeypatch.syspath_prepend(os.getcwd())
    names = ("library/core.py", "six.py", "library_of_mine/a.py", "net.py")
    assert [is_own(os.path.abspath(name)) for name in names] == [False, False, True, True]
