"""Which reference a rig is held to: its checkpoint's outputs baseline, or a variant."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gaudi_models.backends.fp8 import FP8_LIMITS
from gaudi_models.checkpoint import Checkpoint
from gaudi_models.options import EMULATED
from gaudi_models.quant.measurements import measurements_path, read_measurements, write_measurements
from gaudi_models.suite.baseline import STORED_PRECISIONS, OutputBaseline, ReferenceRequest
from gaudi_models.suite.case import SEEDED, Rig
from gaudi_models.suite.checkpoints import built
from gaudi_models.suite.outcome import NotRun
from gaudi_models.suite.reference.fp8 import Fp8Rounding
from gaudi_models.suite.references import References
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.workloads import LONG_WORKLOADS, SEARCHES


def needs_variant(rig: Rig, workload: str) -> bool:
    options = rig.options
    changed = bool(options.quantizes or options.adapter)
    return changed or workload in LONG_WORKLOADS or options.precision not in STORED_PRECISIONS


@dataclass(frozen=True)
class Expectations:
    references: References
    scratch: Path
    checkpoint: Callable[[Subject], Checkpoint]
    real_card: Callable[[Rig], str]  # its generation

    def of(self, rig: Rig, workload: str) -> tuple[list[ReferenceRequest], dict[str, float]]:
        """The reference's requests, none if it has no such workload, and its FP8 scales."""
        subject, workload = rig.subject, "mixed" if workload in SEARCHES else workload
        if needs_variant(rig, workload):
            how = rig.options.precision, self.rounding(rig), self.with_files(rig).options.adapter
            found = self.references.variant(subject, self.checkpoint(subject), workload, *how)
            return found.requests, found.fp8_scales
        self.references.require(OutputBaseline, subject)
        return self.references.outputs(subject, self.checkpoint(subject)).workloads.get(workload, []), {}

    def with_files(self, rig: Rig) -> Rig:
        """With the files that a case lacks: its adapter, and for its FP8 the reference's measurements."""
        if rig.options.adapter.startswith(SEEDED):
            from gaudi_models.suite.checkpoints.adapters import build_adapter

            kind, base = rig.options.adapter.removeprefix(SEEDED), self.checkpoint(rig.subject)
            folder = built(f"{kind}-{base.fingerprint()}", partial(build_adapter, kind, base))
            rig = replace(rig, options=replace(rig.options, adapter=str(folder)))
        config = rig.options.quantizes
        if not config or config.stats_path or not config.needs_measurements:
            return rig
        config = replace(config, stats_path=str(self.scratch / f"{rig.subject.name}-{os.getpid()}"))
        if not measurements_path(config).exists():
            write_measurements(config, self.references.measurements(rig.subject, self.checkpoint(rig.subject)))
        return replace(rig, options=replace(rig.options, fp8=config))

    def rounding(self, rig: Rig) -> Fp8Rounding | None:
        """What the reference does for this rig's FP8."""
        options = self.with_files(rig).options
        if not (config := options.quantizes):
            return None
        if options.on_gaudi:
            card = options.emulated_card if options.device == EMULATED else self.real_card(rig)
        else:
            card = "gaudi2" if config.gaudi2_scales else "gaudi3"
        if card not in FP8_LIMITS:
            raise NotRun(f"a {card} has no FP8")
        checkpoint = self.checkpoint(rig.subject)
        maxabs = read_measurements(config, checkpoint, options.adapter).maxabs if config.needs_measurements else {}
        return Fp8Rounding(options, card, maxabs, checkpoint.config.num_layers)
