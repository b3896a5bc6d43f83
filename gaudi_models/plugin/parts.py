"""Running a part of the selection: one runner's shard, or what an interrupted run left undone."""

from collections.abc import Generator

import pytest

from gaudi_models.plugin.plan import PLAN


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    """After -k and the ordering. Neighbours cost about the same, so dealing them out makes even shards."""
    yield
    plan = config.stash[PLAN]
    (number, count), settled = plan.shard, set(plan.settled)
    mine = dict.fromkeys(item for item in items[number - 1 :: count] if item.nodeid not in settled)
    config.hook.pytest_deselected(items=[item for item in items if item not in mine])
    items[:] = mine
