"""What each gate starts with: the ranks that run its scenario, and what their engine can do."""

from dataclasses import replace

from gaudi_models.engines.protocol import CannotError
from gaudi_models.engines.registry import Capabilities
from gaudi_models.engines.workers.crew import SHORT_DEADLINE, Call, Workers
from gaudi_models.engines.workers.jobs import Setup
from gaudi_models.errors import first_broken
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import MEASURE, TRAFFIC, WARM_UP
from gaudi_models.suite.reference.lookup import References

_DEADLINES = {"tiny": SHORT_DEADLINE, "small": 1200}  # seconds for one job, by tier
_LARGE_MODEL_DEADLINE, _SERVERS_DEADLINE = 3600, 7200
CANNOT_SCORE = "it does not score given tokens"


def ranks_for(scenario: Scenario, references: References, workers: Workers) -> tuple[Setup, Call]:
    spec, size = scenario.spec, scenario.world_size
    checkpoint, options = _files(scenario, references, workers), references.with_files(scenario).options
    # A server may take long to warm up, and its client notices a hang by itself.
    seconds = _SERVERS_DEADLINE if workers.engine.client else _DEADLINES.get(spec.tier, _LARGE_MODEL_DEADLINE)
    return workers.setup(checkpoint, options, size), workers.caller(options, size, seconds)


def _files(scenario: Scenario, references: References, workers: Workers) -> Checkpoint:
    """The client of a running server reads no weights."""
    return references.checkpoint(scenario.spec, weights=not workers.engine.server)


def capabilities_for(scenario: Scenario, references: References, workers: Workers) -> Capabilities:
    """Returns what the engine can do. Its `cannot` also covers what the scenario needs and the engine lacks."""
    engine, options, searches = workers.abilities(), scenario.options, scenario.workload.searches
    lacking = first_broken(
        (engine.can_segment or not scenario.spec.segments, "it does not run CLIPSeg"),
        (engine.can_score or not scenario.workload.eval_rows, CANNOT_SCORE),
        (engine.can_search or not searches, "it is not driven with searches or penalties"),
        (engine.rounds_to_fp8 or not options.quantizes, "it does not round to FP8 where the reference does"),
        (engine.rounds_to_fp8 or scenario.workload.name != MEASURE, "it makes no measurements for FP8"),
        (engine.takes_adapters or not options.adapter, "it is not driven with adapters"),
        (engine.takes_embeddings or not options.input_embeds, "it is not given embeddings"),
        (engine.splits_batches or max(options.batch_split, options.decode_batch_split) == 1, "it splits no batch"),
        (engine.takes_traffic or scenario.workload.name not in (*TRAFFIC, WARM_UP), "it is no server"),
        (engine.starts_a_server or not options.sets_a_server, "it starts no server"),
        (not (searches and options.quantizes), "searches and penalties are judged without FP8"),
    )
    if lacking or scenario.spec.segments:  # No checkpoint has been fetched so far.
        return replace(engine, cannot=lacking)
    checkpoint = _files(scenario, references, workers)
    engine = workers.capabilities(workers.setup(checkpoint, options, scenario.world_size))
    if options.quantizes and not engine.cannot and (packed := checkpoint.quantization):
        return replace(engine, cannot=f"this checkpoint is quantised with {packed.upper()}, and FP8 needs the original")
    return engine


def require_able(scenario: Scenario, references: References, workers: Workers) -> Capabilities:
    """Ends the case as not run unless the engine can serve it."""
    if (engine := capabilities_for(scenario, references, workers)).cannot:
        raise CannotError(engine.cannot)
    return engine
