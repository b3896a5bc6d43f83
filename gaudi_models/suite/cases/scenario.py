"""What a gate judges. pytest, `check`, `signoff` and `triage` each build a scenario."""

from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Wave
from gaudi_models.inputs.prompt_file import PromptFile
from gaudi_models.suite.cases.workloads import SEARCHES
from gaudi_models.suite.samples.specs import ModelSpec


@dataclass(frozen=True)
class Workload:
    """What a model is asked."""

    name: str = "mixed"  # of a built-in workload, or "prompts"
    # Exact requests take the place of the built-in ones, whose stored rows still serve where their prompts match.
    requests: tuple[Request, ...] = ()
    eval_rows: int = 0  # If set, this many questions of each lm-eval task are judged.
    eval_drop: float = 0.0  # in points. If set, fewer questions are judged once they show or rule out this drop.
    prompts: PromptFile | None = None  # the user's own
    seed: int = 0  # of a generated workload
    traffic: tuple[Wave, ...] = ()  # For a server, it takes the place of all the above.

    @property
    def searches(self) -> bool:
        """Whether a search or a penalty chooses its tokens."""
        return not all(each.follows_the_model for each in self.requests) if self.requests else self.name in SEARCHES

    @property
    def samples(self) -> bool:
        return any(each.sampling for each in self.requests) if self.requests else self.name == "chat"


@dataclass(frozen=True)
class Scenario:
    """It may have any options, where a case has only those of the matrix."""

    spec: ModelSpec
    options: RunOptions
    world_size: int = 1
    workload: Workload = Workload()

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.workload.requests

    def with_options(self, **changes: Any) -> "Scenario":
        return replace(self, options=replace(self.options, **changes))

    def with_workload(self, **changes: Any) -> "Scenario":
        return replace(self, workload=replace(self.workload, **changes))
