"""Published models against their makers' own tools. Only `make test-published` collects these."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("nnunetv2") else ["*"]
