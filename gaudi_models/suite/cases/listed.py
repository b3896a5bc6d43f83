"""One of a user's models with its engine, ranks and gates, as `check` runs it and as a models file lists it."""

from dataclasses import dataclass, replace
from functools import cached_property

from gaudi_models.devices.choosing import require_devices
from gaudi_models.errors import GaudiModelsError, OptionError, first_line
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection, check_cases
from gaudi_models.suite.samples.specs import ModelSpec, custom_spec


@dataclass(frozen=True)
class ListedModel:
    asked: ModelSpec  # It has no family, since its checkpoint has not been opened.
    platform: Platform
    gates: tuple[str, ...] = ("outputs",)
    ranks: tuple[int, ...] = ()  # Every case runs on each of these. If it is empty, one case is sharded.
    sharded: int | None = None  # the ranks of that case, if they were asked for
    place: str = ""  # in the models file

    @cached_property
    def spec(self) -> ModelSpec:
        return replace(self.asked, family=custom_spec(self.asked.source, self.asked.trusts_code).family)

    @cached_property
    def cases(self) -> dict[str, list[Case]]:
        """Returns the cases by gate. It reads the checkpoint's settings and tokenizer, and not its weights."""
        most = max(self.ranks, default=self.sharded or 1)
        require_devices(self.platform.device, most)
        checkpoint = self.spec.files(weights=False)
        if most > checkpoint.num_heads:
            raise OptionError(f"{most} ranks are more than this model's attention heads")
        splits = checkpoint.num_heads > 1 and not self.platform.engine.client
        sharded, chat = self.sharded or (2 if splits else 1), bool(load_tokenizer(checkpoint).chat_template)
        selection = Selection(world_sizes=self.ranks, models=(self.spec,), platform=self.platform)
        outputs = check_cases(self.spec, sharded, chat, self.platform, self.ranks)
        cases = {gate: outputs if gate == "outputs" else selection.cases(gate) for gate in self.gates}
        if empty := [gate for gate in cases if not cases[gate]]:
            raise OptionError(f"the {empty[0]} gate has no case with these flags and ranks on {self.platform.device}")
        return cases

    @cached_property
    def trouble(self) -> str:
        """Says why the model cannot be opened. It is empty if it can be."""
        try:
            self.cases  # noqa: B018
        except Exception as error:  # transformers may raise anything of a folder, and the other models still run.
            return cause_of(error)
        return ""


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, GaudiModelsError) else f"{type(error).__name__}: {first_line(error)}"
