"""Gives the tests of the stand-in for flash-attn their fixtures."""

import importlib.metadata

import pytest

from anyattn.flash_attn._stand_in import install


@pytest.fixture
def absent():
    for name in ("flash_attn", "flash_attn_3"):
        if next(iter(importlib.metadata.distributions(name=name)), None):
            pytest.skip(f"{name} is installed, so nothing stands in for it")


@pytest.fixture
def stand_in(absent):  # noqa: ARG001
    undo = install()
    yield
    undo()
