import gc

import pytest

pytest_plugins = ["gaudi_models.plugin"]

gc.disable()  # until the libraries are imported: they make many objects, and no garbage


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Later collections, of which the reference asks for many, then pass over those objects."""
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
