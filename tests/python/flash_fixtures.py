"""Gives the tests of the stand-in for flash-attn their fixtures."""

import importlib.metadata

import pytest

import anyattn


@pytest.fixture
def absent():
    for name in ("flash_attn", "flash_attn_3"):
        if next(iter(importlib.metadata.distributions(name=name)), None):
            pytest.skip(f"{name} is installed, so nothing stands in for it")


@pytest.fixture
def stand_in(absent):  # noqa: ARG001
    with anyattn.patch(flash_attn=True) as handle:
        yield handle
