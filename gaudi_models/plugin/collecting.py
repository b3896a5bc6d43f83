"""Supplies the gates' tests, so that a user's models are judged in a repository that has no test file."""

import os
from collections.abc import Generator, Iterable
from pathlib import Path

import pytest

from gaudi_models.plugin import gates
from gaudi_models.plugin.cases import CASE_FIXTURES, case_of, unopened_of
from gaudi_models.plugin.plan import PLAN

_NAME = "gaudi-models"


class Gates(pytest.Module):
    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        """pytest makes a placeholder for a test with no parameters, and those are left out."""
        self.obj = gates
        return [
            each for each in super().collect() if isinstance(each, pytest.Item) and (case_of(each) or unopened_of(each))
        ]

    def funcnamefilter(self, name: str) -> bool:
        """The project's `python_functions` has no say over these."""
        return name.startswith("test_")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Gates | None:
    listing = parent.config.stash[PLAN].models_file
    return Gates.from_parent(parent, path=file_path) if listing and file_path == listing else None


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> Gates | None:
    """`gaudi-models nightly` names that file."""
    return Gates.from_parent(parent, path=module_path, nodeid=_NAME) if module_path == Path(gates.__file__) else None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> Generator[None, None, None]:
    """A repository's own test of a gate takes the place of the supplied one."""
    config, listing = session.config, session.config.stash[PLAN].models_file
    asks = listing or config.option.model or config.option.case
    if asks and not any(map(_is_supplied, items)) and not any("::" in word for word in config.args):
        nodeid = os.path.relpath(listing, config.rootpath) if listing else _NAME
        items += session.genitems(Gates.from_parent(session, path=listing or Path(gates.__file__), nodeid=nodeid))
    taken = {name for item in items if not _is_supplied(item) for name in _fixtures(item)}
    replaced = dict.fromkeys(item for item in items if _is_supplied(item) and taken & _fixtures(item))
    config.hook.pytest_deselected(items=list(replaced))
    items[:] = [item for item in items if item not in replaced]
    yield


def _is_supplied(item: pytest.Item) -> bool:
    return isinstance(item.parent, Gates)


def _fixtures(item: pytest.Item) -> set[str]:
    """A test that takes a case and gives no verdict on it stands for no gate."""
    names = getattr(item, "fixturenames", ())
    return CASE_FIXTURES.keys() & names if "expect_pass" in names else set()
