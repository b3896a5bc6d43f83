"""The `suite` fixture of a run whose models each have an engine of their own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.session import Suite, SuiteSettings


def _by_model(method: str) -> Callable[..., Any]:
    def call(self: "Suites", asked: Any, *more: Any, **keywords: Any) -> Any:
        return getattr(self.of(asked.spec), method)(asked, *more, **keywords)

    return call


class Suites(Suite):
    """Hands each case or scenario to the suite of its model."""

    def __init__(self, settings: SuiteSettings, platform_of: Callable[[ModelSpec], Platform]) -> None:
        super().__init__(settings)
        self._platform_of = platform_of
        self._suites: dict[Platform, Suite] = {}

    def of(self, spec: ModelSpec) -> Suite:
        """The other suites' ranks end first, since they hold the cards."""
        if (platform := self._platform_of(spec)) not in self._suites:
            self._suites[platform] = Suite(replace(self.settings, platform=platform))
        self._close_all_but(platform)
        return self._suites[platform].with_fault(self.settings.fault)

    def close(self) -> None:
        self._close_all_but(None)

    def _close_all_but(self, kept: Platform | None) -> None:
        super().close()
        for platform, suite in self._suites.items():
            if platform != kept:
                suite.close()

    scenario, capabilities, judge = _by_model("scenario"), _by_model("capabilities"), _by_model("judge")
    check_outputs, check_scores = _by_model("check_outputs"), _by_model("check_scores")
    check_throughput, check_cost = _by_model("check_throughput"), _by_model("check_cost")
    check_training = _by_model("check_training")
