"""Contract tests: a test that takes `card` has its body run in a rank, on the real card or the emulated one.

There, `card` is the backend. Other arguments must be parameters that JSON can hold. To narrow where it runs:
`@pytest.mark.card(mode="lazy", ranks=2, emulated=True)`. With `board="HL-3"`, other real boards skip it.
"""

import json
from dataclasses import replace
from typing import Any

import pytest

from gaudi_models.base.options import EMULATED, RunOptions
from gaudi_models.devices.cards import require_cards
from gaudi_models.plugin.plan import PLAN


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "card(mode, ranks, emulated, board): where a contract test runs")


def _settings(node: Any) -> dict[str, Any]:
    """The closest mark wins."""
    return {name: value for mark in reversed(list(node.iter_markers("card"))) for name, value in mark.kwargs.items()}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "card" in metafunc.fixturenames:
        platform, settings = metafunc.config.stash[PLAN].selection.platform, _settings(metafunc.definition)
        # Tests of the emulator itself say nothing of a night's host.
        is_left_out = settings.get("emulated") and platform.on_gaudi and metafunc.config.option.nightly
        if settings.get("emulated") or not platform.on_gaudi:
            platform = replace(platform, device=EMULATED)
        modes = [mode for mode in platform.modes if settings.get("mode", mode) == mode and not is_left_out]
        cards = [platform.bare_options(mode) for mode in modes]
        metafunc.parametrize("card", cards, ids=[f"{platform.device}-{mode}" for mode in modes], indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    """First, since they explain any later failure, and grouped so that each pool starts once."""

    def pool(item: Any) -> tuple[Any, ...]:
        if "card" not in getattr(item, "fixturenames", ()):
            return (1,)
        options = item.callspec.params["card"]
        return 0, options.device, _settings(item).get("ranks", 1), options.hpu_mode

    items.sort(key=pool)


@pytest.fixture
def card(request: pytest.FixtureRequest, suite: Any, expect_pass: Any) -> RunOptions:
    board = _settings(request.node).get("board")
    if board and request.param.device == "hpu" and not require_cards()[0].board.startswith(board):
        pytest.skip(f"only {board}xx boards have this")
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    fixtures: dict[str, Any] = pyfuncitem.funcargs
    if "card" not in fixtures:
        return None
    parameters = {name: value for name, value in pyfuncitem.callspec.params.items() if name != "card"}
    test = f"{pyfuncitem.module.__name__}:{pyfuncitem.originalname}"
    ranks = _settings(pyfuncitem).get("ranks", 1)
    fixtures["expect_pass"](fixtures["suite"].check_contract(fixtures["card"], ranks, test, json.dumps(parameters)))
    return True
