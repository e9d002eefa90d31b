"""An S3 server on 127.0.0.1, which can fail and be slow. Only `make test-storage` collects these."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("moto") else ["*"]


@pytest.fixture
def store(monkeypatch):
    import fsspec

    from tests.storage.server import serving

    with serving(monkeypatch.setenv) as server:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.endpoint})
        yield server
