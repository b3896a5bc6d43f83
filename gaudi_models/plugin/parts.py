"""Running a part of the selection: one runner's shard, or what an interrupted run left undone."""

from collections.abc import Generator

import pytest

from gaudi_models.plugin.cases import case_of
from gaudi_models.plugin.plan import PLAN


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    """After -k and the ordering. Neighbours cost about the same, so dealing them out makes even shards."""
    yield
    plan = config.stash[PLAN]
    (number, count), done = plan.shard, {each.key if each.checkpoint else each.id for each in plan.resumed}

    def is_done(item: pytest.Item) -> bool:
        return ((found[0], found[1].id) if (found := case_of(item)) else item.nodeid) in done

    mine = dict.fromkeys(item for item in items[number - 1 :: count] if not is_done(item))
    config.hook.pytest_deselected(items=[item for item in items if item not in mine])
    items[:] = mine
