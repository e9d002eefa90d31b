from importlib import import_module

import pytest


@pytest.fixture(scope="session", params=["torch", "chainer"])
def kit(request):
    """A framework's way to do what the tests need. A worker imports only the one that it trains."""
    return import_module(f"tests.training.{request.param}_kit")


@pytest.fixture(scope="session")
def any_kit():
    """For behaviour in which the framework has no part. Chainer's workers are the quicker to start."""
    return import_module("tests.training.chainer_kit")
