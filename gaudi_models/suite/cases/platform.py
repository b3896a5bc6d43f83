"""Where a run's cases go. On a Gaudi the mode is one more axis, and so is the card if it is emulated."""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gaudi_models.base.fp8_config import CONFIG_VARIABLE
from gaudi_models.base.options import EMULATED, GAUDI_DEVICES, HPU_MODES, NOTHING, RunOptions
from gaudi_models.devices.mode import why_unusable
from gaudi_models.engines.flags import engine_words
from gaudi_models.engines.protocol import NATIVE, Engine, EngineChoice
from gaudi_models.engines.registry import Capabilities, abilities_of, identity_of
from gaudi_models.errors import GaudiModelsError, OptionError
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.chosen import spec_words
from gaudi_models.suite.cases.run_flags import flagged_options, options_for
from gaudi_models.suite.cases.scenario import Scenario, Workload
from gaudi_models.suite.cases.timing import TIMING_FLAGS, TimingPlan
from gaudi_models.suite.cases.workloads import FRESH, PROMPTS


def refuse_quant_config(command: str) -> None:
    """For a command whose cases each name their own precision. It would pass a model that the shell never runs."""
    if os.environ.get(CONFIG_VARIABLE):
        raise GaudiModelsError(
            f"{CONFIG_VARIABLE} is set, and {command} does not judge the quantisation that it asks for. "
            f"Judge that with `gaudi-models signoff --model M`, or unset {CONFIG_VARIABLE}"
        )


def _points(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and 0.1 <= float(text) <= 50):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of points from 0.1 to 50, such as 4")
    return float(text)


PLATFORM_FLAGS: dict[str, dict[str, Any]] = {
    "--seed": {"type": int, "metavar": "N", "help": f"of the inputs of {FRESH} cases (default: today, as YYYYMMDD)"},
    "--eval_drop": {"type": _points, "metavar": "POINTS", "help": "the fall of an lm-eval score that must be seen"},
    **TIMING_FLAGS,
}


def seed_or_today(seed: int | None) -> int:
    """The shards of one night agree on the date."""
    return int(time.strftime("%Y%m%d", time.gmtime())) if seed is None else seed


@dataclass(frozen=True)
class Platform:
    device: str = "cpu"
    hpu_mode: str = ""  # empty: both
    emulated_card: str = RunOptions.emulated_card
    emulated_release: str = RunOptions.emulated_release
    engine: EngineChoice = EngineChoice()  # noqa: RUF009
    seed: int = 0  # of the cases whose inputs are fresh each night
    eval_drop: float = 0.0  # the fall of an lm-eval score that matters, in points; 0 if the user has named none
    timing: TimingPlan = TimingPlan()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.bare_options(self.hpu_mode)  # refuses what contradicts

    def bare_options(self, hpu_mode: str) -> RunOptions:
        """Enough to open the device."""
        card, release = self.emulated_card, self.emulated_release
        return RunOptions(device=self.device, hpu_mode=hpu_mode, emulated_card=card, emulated_release=release)

    @classmethod
    def of(cls, options: RunOptions, engine: EngineChoice = engine) -> "Platform":
        return cls(options.device, options.hpu_mode, options.emulated_card, options.emulated_release, engine)

    @classmethod
    def emulated(cls, hpu_mode: str = "") -> "Platform":
        return cls(EMULATED, hpu_mode)

    @property
    def on_gaudi(self) -> bool:
        return self.device in GAUDI_DEVICES

    @property
    def abilities(self) -> Capabilities:
        """Returns what the engine can do with any checkpoint, as far as that is known before a rank starts."""
        if self.engine.name == NATIVE:  # It can do everything, and importing its class would load torch.
            return Capabilities()
        try:
            return abilities_of(self.engine)
        except OptionError:  # Its class is in another environment, or its cases will name what is wrong.
            return Capabilities(can_search=Engine.can_search, rounds_to_fp8=Engine.rounds_to_fp8)

    @property
    def deployment(self) -> str:
        """Returns what tells this server from others. A running one is asked."""
        with contextlib.suppress(OptionError):  # as for `abilities`
            return identity_of(self.engine).removeprefix(self.engine.name).strip()
        return ""

    def require_run_flags(self, words: tuple[str, ...]) -> None:
        if words and self.engine.launch:
            raise OptionError(f"vLLM takes no {words[0]}; give its own flags as --server_flags")
        if words and self.engine.server:
            raise OptionError(f"a server runs as it is configured, so it takes no {words[0]}; see --server_dtype")
        if words:
            replace(flagged_options(words, self.device), hpu_mode=self.hpu_mode)  # It refuses what contradicts.

    @property
    def modes(self) -> tuple[str, ...]:
        return (self.hpu_mode,) if self.hpu_mode else HPU_MODES

    def mode_here(self, mode: str) -> str:
        """Returns the mode that this interpreter's torch must have. Another environment has a torch of its own."""
        return "" if (self.engine.launch or self.engine).python else mode

    def in_each_mode(self, cases: Iterable[Case]) -> list[Case]:
        return [placed for case in cases for placed in self._placements(case)]

    def in_turns(self, cases: Iterable[Case]) -> list[Case]:
        """For cases that cost too much to run twice: the modes that this host has take turns."""

        def usable(placed: list[Case]) -> list[Case]:
            able = [each for each in placed if not why_unusable(self.device, self.mode_here(each.hpu_mode))]
            return able or placed

        choices = map(usable, filter(None, map(self._placements, cases)))
        return [placed[turn % len(placed)] for turn, placed in enumerate(choices)]

    def named(self, case: Case) -> list[Case]:
        """A case that the user asked for by id, which may name its own mode and card."""
        if case.workload == PROMPTS and not case.spec.prompts:
            raise OptionError(f"{case.id} needs --prompts FILE")
        if case.hpu_mode and not (case.emulated_card or self.on_gaudi):
            raise OptionError(f"{case.id} needs --device hpu")
        if case.emulated_card:
            return [case]
        placements = [each for each in self._placements(case) if case.hpu_mode in ("", each.hpu_mode)]
        if not placements:
            raise OptionError(f"{case.id} cannot run on --device {self.device} in this mode")
        return placements

    def options(self, case: Case) -> RunOptions:
        options = options_for(case, self.device)
        rounds = tuple(sorted({*self.engine.rounds, "cache"} - {NOTHING})) if case.fp8_cache else self.engine.rounds
        return replace(options, emulated_release=self.emulated_release, engine_rounds=rounds)

    def scenario(self, case: Case) -> Scenario:
        prompts = case.spec.prompts if case.workload == PROMPTS else None
        workload = Workload(
            case.workload,
            eval_rows=case.eval_rows,
            eval_drop=self.eval_drop,
            prompts=prompts,
            seed=self.seed if case.workload == FRESH else 0,
        )
        return Scenario(case.spec, self.options(case), case.world_size, workload)

    def selector(self, case: Case, more: Sequence[str] = ()) -> str:
        """The pytest options that pick this case alone."""
        words = [*self.words(case), *more, "--case", replace(case, eval_rows=0).id]
        # pytest takes a path that stands alone for a place to collect from, and then misses our conftest.py.
        signs = ("=" if os.path.exists(word) else " " for word in words)
        return "".join(itertools.chain(*zip(signs, map(shlex.quote, words), strict=True)))[1:]

    def triage_command(self, case: Case, more: Sequence[str] = ()) -> str:
        return shlex.join(["gaudi-models", "triage", *self.words(case), *more, case.id])

    def words(self, case: Case) -> list[str]:
        """What pytest and triage need, besides its id, to run this case again."""
        words = ["--device", case.device(self.device), *engine_words(self.engine)]
        if self.emulated_release != RunOptions.emulated_release:
            words += ["--emulated-release", self.emulated_release]
        if case.workload == FRESH:
            words += ["--seed", str(self.seed)]
        if self.eval_drop and case.eval_rows:
            words += ["--eval-drop", f"{self.eval_drop:g}"]
        if self.timing.against:
            words += ["--against", self.timing.against]
        return words + spec_words(case.spec)

    def _placements(self, case: Case) -> list[Case]:
        card = self.emulated_card if self.device == EMULATED else ""
        placed = [replace(case, hpu_mode=mode, emulated_card=card) for mode in self.modes] if self.on_gaudi else [case]
        return [each for each in placed if each.valid and (each.hpu_mode or each.softmax != "fast")]
