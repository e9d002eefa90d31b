"""Hugging Face's models and data sets, against their own tools. Only `make test-hub` collects these."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("transformers") else ["*"]
