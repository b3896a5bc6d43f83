"""The one place that a gate asks for a scenario's checkpoint and its reference."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gaudi_models.base.fp8_config import FP8_LIMITS
from gaudi_models.base.options import EMULATED
from gaudi_models.errors import UnavailableError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.measurements import measurements_path, read_measurements, write_measurements
from gaudi_models.suite.cases.case import SEEDED
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.workloads import GENERATED, LONG_WORKLOADS, MEASURE, PROMPTS, SEARCHES
from gaudi_models.suite.reference.exact import ExactRows
from gaudi_models.suite.reference.fp8 import Fp8Rounding
from gaudi_models.suite.reference.rows import ReferenceModel
from gaudi_models.suite.reference.stored import StoredReferences
from gaudi_models.suite.results import NotRun
from gaudi_models.suite.samples import built
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import STORED_PRECISIONS, OutputBaseline, ReferenceRequest, ReferenceRow


@dataclass(frozen=True)
class References:
    stored: StoredReferences
    scratch: Path
    eval_data: str | None
    real_card: Callable[[Scenario], str]  # It names the card's generation.
    _checkpoints: dict[tuple[ModelSpec, bool], Checkpoint | UnavailableError] = field(default_factory=dict)
    _exact: dict[tuple[ModelSpec, str], ExactRows] = field(default_factory=dict)  # by checkpoint, and by what rounds

    def checkpoint(self, spec: ModelSpec, weights: bool = True) -> Checkpoint:
        """A download that failed is not tried again for each case."""
        if (spec, weights) not in self._checkpoints:
            try:
                self._checkpoints[spec, weights] = spec.files(weights)
            except UnavailableError as error:
                self._checkpoints[spec, weights] = error
        if isinstance(found := self._checkpoints[spec, weights], UnavailableError):
            raise found
        return found

    def require(self, scenario: Scenario) -> None:
        """Reports a missing baseline before gigabytes are fetched."""
        if not _needs_variant(scenario):
            self.stored.require(OutputBaseline, scenario.spec)

    def requests(self, scenario: Scenario) -> tuple[list[ReferenceRequest], dict[str, float]]:
        """Returns the reference for the built-in workload, and its FP8 scales. It is empty if there is none."""
        self.require(scenario)
        spec, name = (
            scenario.spec,
            "mixed" if scenario.workload.name in (*SEARCHES, MEASURE, PROMPTS) else scenario.workload.name,
        )
        if _needs_variant(scenario):
            how = scenario.options.precision, self.rounding(scenario), self.with_files(scenario).options.adapter
            found = self.stored.variant(spec, self.checkpoint(spec), name, *how)
            return found.requests, found.fp8_scales
        return self.stored.outputs(spec, self.checkpoint(spec)).workloads.get(name, []), {}

    def exact_rows(self, scenario: Scenario) -> tuple[ReferenceRequest, list[list[ReferenceRow]]]:
        """Returns the rows whose noise is pooled, and the rows of each of the scenario's exact requests."""
        name = scenario.workload.name
        names = [name] if name in GENERATED else dict.fromkeys(["mixed", name])
        workloads = [self.requests(scenario.with_workload(name=each))[0] for each in names]
        options, fp8 = scenario.options, self.rounding(scenario)
        kind = options.precision + (fp8.key if fp8 else "") + options.adapter
        how = options.precision, fp8, self.with_files(scenario).options.adapter
        measure = partial(self.stored.rows, scenario.spec, self.checkpoint(scenario.spec), *how)
        return self._exact.setdefault((scenario.spec, kind), ExactRows(measure)).of(scenario.requests, workloads)

    def model(self, scenario: Scenario) -> ReferenceModel:
        fp8, adapter = self.rounding(scenario), self.with_files(scenario).options.adapter
        return ReferenceModel(self.checkpoint(scenario.spec), "Reference", fp8=fp8, adapter=adapter)

    def with_files(self, scenario: Scenario) -> Scenario:
        """Adds the files that a case lacks: its adapter, and for its FP8 the reference's measurements."""
        spec = scenario.spec
        if scenario.options.adapter.startswith(SEEDED):
            from gaudi_models.suite.samples.adapters import build_adapter

            kind, base = scenario.options.adapter.removeprefix(SEEDED), spec.checkpoint()
            folder = built(f"{kind}-{base.fingerprint()}", partial(build_adapter, kind, base, is_odd=spec.is_odd))
            scenario = scenario.with_options(adapter=str(folder))
        config = scenario.options.quantizes
        if not config or config.stats_path or not config.needs_measurements:
            return scenario
        config = replace(config, stats_path=str(self.scratch / f"{spec.name}-{os.getpid()}"))
        if not measurements_path(config).exists():
            write_measurements(config, self.stored.measurements(spec, self.checkpoint(spec)))
        return scenario.with_options(fp8=config)

    def rounding(self, scenario: Scenario) -> Fp8Rounding | None:
        """Returns what the reference does for this scenario's FP8."""
        options = self.with_files(scenario).options
        if not (config := options.quantizes):
            return None
        if options.on_gaudi:
            card = options.emulated_card if options.device == EMULATED else self.real_card(scenario)
        else:
            card = "gaudi2" if config.gaudi2_scales else "gaudi3"
        if card not in FP8_LIMITS:
            raise NotRun(f"a {card} has no FP8")
        checkpoint = self.checkpoint(scenario.spec)
        maxabs = read_measurements(config, checkpoint, options.adapter).maxabs if config.needs_measurements else {}
        return Fp8Rounding(options, card, maxabs, checkpoint.num_layers)


def _needs_variant(scenario: Scenario) -> bool:
    options = scenario.options
    changed = bool(options.quantizes or options.adapter)
    is_unusual = scenario.spec.is_unstored or scenario.workload.name in (*LONG_WORKLOADS, *GENERATED)
    return changed or is_unusual or options.precision not in STORED_PRECISIONS
