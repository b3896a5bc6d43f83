"""Sending a scenario's traffic, which needs no reference, and judging it, which needs no server."""

from dataclasses import replace
from pathlib import Path

from gaudi_models.base.traffic import Call, Wave
from gaudi_models.engines.protocol import GeneratedRow, Server
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.evidence import Evidence
from gaudi_models.suite.gates.outputs.findings import Findings
from gaudi_models.suite.gates.outputs.prompts import places_of, prompt_requests
from gaudi_models.suite.gates.ranks import ranks_for, require_able
from gaudi_models.suite.gates.serving.judging import Judge
from gaudi_models.suite.gates.serving.planning import planned
from gaudi_models.suite.reference.lookup import References
from gaudi_models.suite.results import NotRun, Outcome, Status
from gaudi_models.suite.store.traffic import RecordedCase


def traffic_of(scenario: Scenario, references: References, workers: Workers) -> tuple[list[Wave], list[str]]:
    """Returns the waves, and the reasons for what this server is not sent."""
    require_able(scenario, references, workers)
    setup, call = ranks_for(scenario, references, workers)

    def ask(asked: Call) -> GeneratedRow:
        if not (rows := call(jobs.send_traffic, setup, [Wave([asked])])[0].replies[0][0].rows):
            raise GaudiModelsError("the server answered one prompt with 0 rows")
        return rows[0]

    profile, server = call(jobs.profile_server, setup)[0], workers.engine.client or Server("")
    waves, left_out = planned(scenario, setup.checkpoint(), profile, server, ask)
    if not waves:
        raise NotRun("; ".join(left_out))
    return waves, left_out


def record_case(scenario: Scenario, references: References, workers: Workers) -> RecordedCase:
    places: list[list[str]] = []
    if (file := scenario.workload.prompts) and not (scenario.requests or scenario.workload.traffic):
        requests = prompt_requests(file, references.checkpoint(scenario.spec, weights=False))
        scenario, places = scenario.with_workload(requests=requests), places_of(file, requests)
    waves, left_out = traffic_of(scenario, references, workers)
    setup, call = ranks_for(scenario, references, workers)
    options, workload, server = scenario.options, scenario.workload, workers.engine.client or Server("")
    # Traffic that has been cut down is no longer what its name says, and proves nothing.
    name = "" if workload.traffic else "prompts" if workload.requests else workload.name
    case = RecordedCase(name, options.dtype, options.engine_rounds, server.base_url, server.timeout, left_out, places)
    return replace(case, exchange=call(jobs.send_traffic, setup, waves)[0])


def judge_case(case: RecordedCase, findings: Findings, reports: Path | None) -> Outcome:
    if not case.exchange:
        return Outcome(Status[case.status_name], case.summary, evidence=Evidence(symptoms=case.symptoms))
    findings.nouns = "wave", "request"
    return Judge(case, case.exchange, findings, reports).outcome()
