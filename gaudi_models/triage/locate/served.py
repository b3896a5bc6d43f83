"""A traced run of a server that the suite starts. It gets the same traffic, and one of its rows is watched."""

from dataclasses import replace

from gaudi_models.base.request import Request
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import NUMBERS
from gaudi_models.suite.gates.outputs.findings import Findings
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.gates.serving.gate import judge_case
from gaudi_models.suite.results import Outcome
from gaudi_models.suite.session import Suite
from gaudi_models.suite.store.traffic import RecordedCase
from gaudi_models.triage.hooks import watchable
from gaudi_models.triage.locate import jobs
from gaudi_models.triage.locate.traced import TracedRun
from gaudi_models.triage.locate.watch import Watch


class ServedRun(TracedRun):
    def _prepare(self, suite: Suite, scenario: Scenario, outcome: Outcome, folder: str) -> None:
        if not (bad := next((each for each in outcome.evidence.bad_rows if each.token_ids), None)):
            raise GaudiModelsError("no one row is known to be wrong")
        self._waves = list(scenario.workload.traffic[: bad.request + 1])
        if (call := self._waves[-1].calls[bad.row]).adapter:
            raise GaudiModelsError("the wrong row has an adapter")
        scenario = replace(scenario, options=watchable(scenario.options))
        self._setup, self._call = ranks_for(scenario, suite.references, suite.workers)
        self.options, self.checkpoint = self._setup.options, self._setup.checkpoint()
        self.request, self._steps, self._tokens = Request([call.prompt], 1), {0: bad.step}, bad.token_ids
        self._watch = Watch(0, {0: self._positions(0)}, folder, text=call.prompt + bad.token_ids)

    def reads_attention(self, position: int, prompt: list[int]) -> bool:
        return False

    def _serve(self, watch: Watch, judged: bool = False) -> tuple[list[list[int]], bool]:
        if watch.survey:
            raise GaudiModelsError("a server's layers are known only for the families of our own models")
        [exchange] = self._call(jobs.send_watched, self._setup, self._waves, watch)
        if not watch.path(0).exists():
            raise GaudiModelsError("the wrong row was not seen in its layers")
        case = RecordedCase("", self.options.dtype, self.options.engine_rounds, exchange=exchange)
        return [self._tokens], judged and NUMBERS in judge_case(
            case, Findings(self.checkpoint, False), None
        ).evidence.symptoms
