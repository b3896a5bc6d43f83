"""What each gate starts with: the ranks that run its scenario, and what their engine can do."""

from gaudi_models.engines.protocol import NATIVE
from gaudi_models.engines.registry import Capabilities
from gaudi_models.engines.workers.crew import SHORT_DEADLINE, Call, Workers
from gaudi_models.engines.workers.jobs import Setup
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.reference.lookup import References

_DEADLINES = {"tiny": SHORT_DEADLINE, "small": 1200}  # seconds for one job, by tier
_LARGE_MODEL_DEADLINE = 3600


def ranks_for(scenario: Scenario, references: References, workers: Workers) -> tuple[Setup, Call]:
    spec, size = scenario.spec, scenario.world_size
    checkpoint, options = references.checkpoint(spec), references.with_files(scenario).options
    seconds = _DEADLINES.get(spec.tier, _LARGE_MODEL_DEADLINE)
    return workers.setup(checkpoint, options, size), workers.caller(options, size, seconds)


def capabilities_for(scenario: Scenario, references: References, workers: Workers) -> Capabilities:
    options, native = scenario.options, workers.engine.name == NATIVE
    if scenario.workload.searches and (options.quantizes or not native):
        return Capabilities("searches and penalties are judged for this package's engine alone, and without FP8")
    if options.quantizes and references.checkpoint(scenario.spec).gptq:
        return Capabilities("this checkpoint is quantised with GPTQ, and FP8 needs the original")
    if native:
        return Capabilities()
    if options.quantizes:
        return Capabilities("FP8 is judged at the points where this package rounds, so for its own engine alone")
    if options.adapter or options.input_embeds or max(options.batch_split, options.decode_batch_split) > 1:
        return Capabilities("adapters, embeddings and a split batch are driven for this package's engine alone")
    return workers.capabilities(workers.setup(references.checkpoint(scenario.spec), options, scenario.world_size))
