"""The start of a run's record: its inputs, and with --resume what it takes over."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import pytest

from gaudi_models.base.git import git_says
from gaudi_models.devices.choosing import card_memories
from gaudi_models.errors import GaudiModelsError
from gaudi_models.plugin.plan import PLAN, RunPlan
from gaudi_models.report import inputs
from gaudi_models.report.resuming import resumed
from gaudi_models.report.writing import new_run
from gaudi_models.suite.cases.run_flags import flagged_options
from gaudi_models.suite.results import Run
from gaudi_models.suite.samples.specs import NAMED

# Those of pytest's own options that choose tests, or that change how one ends.
_PYTEST_OPTIONS = "keyword markexpr deselect ignore ignore_glob override_ini pythonwarnings runxfail lf".split()


def started_run(config: pytest.Config, folder: Path) -> tuple[Run, list[str]]:
    """The run before its first test, and the lines that say what it resumed."""
    plan = config.stash[PLAN]
    shard = "{}/{}".format(*plan.shard) if plan.shard != (1, 1) else ""
    run = new_run(plan.selection.platform, config.rootpath, plan.models_file)
    run = replace(run, plant=plan.fault or "", shard=shard, inputs=_inputs(config))
    return resumed(folder, run, [*NAMED.values(), *plan.specs]) if config.option.resume else (run, [])


def _inputs(config: pytest.Config) -> dict[str, str]:
    """The weights are not here: each result holds its own checkpoint's fingerprint."""
    plan, option = config.stash[PLAN], config.option
    selection, platform = plan.selection, plan.selection.platform
    named = [Path(word.partition("::")[0]) for word in config.args]
    # With no settings file, pytest's root may be any folder above the tests.
    project = [config.rootpath] if config.inipath else [path if path.is_dir() else path.parent for path in named]
    # Runners keep their checkpoints and interpreters in different places, so no path is among the options.
    options = (
        (selection.tiers, selection.world_sizes, [model.name for model in selection.models], selection.nightly),
        (
            option.seed,  # The date's own may change, since each result's command names its seed.
            platform.eval_drop,
            platform.timing,
            platform.hpu_mode,
            platform.emulated_card,
            platform.emulated_release,
            platform.engine.server and platform.engine.server.dtype,
        ),
        ([case.id for case in plan.named_cases], plan.gates, plan.other_tests, option.update_baselines),
        [getattr(option, name, None) for name in _PYTEST_OPTIONS],
        [os.path.relpath(word, config.rootpath) for word in config.args],
    )
    return {
        "code": inputs.digest([inputs.digest_of_files([inputs.PACKAGE]), inputs.digest_of_files(project, inputs.CODE)]),
        "uncommitted changes": inputs.digest(git_says(config.rootpath, "diff", "--no-ext-diff", "HEAD")),
        "engine's code and libraries": _engines_code(plan) if plan.listed else inputs.engine_code(platform.engine),
        **_users_files(plan),
        "planted fault's code": inputs.module_code(plan.fault) if plan.fault else "",
        "baselines and known failures": inputs.digest_of_files([plan.baselines], (".json",)),
        "lm-eval data": inputs.digest_of_files([Path(option.eval_data)]) if option.eval_data else "",
        "options": inputs.digest(options),
        "host": inputs.host(card_memories(plan.device) if plan.cards else []),
        **inputs.environment(),
    }


def _engines_code(plan: RunPlan) -> str:
    found = []
    for engine in dict.fromkeys(replace(model.platform.engine, server=None, launch=None) for model in plan.listed):
        with contextlib.suppress(GaudiModelsError):  # That engine's cases name the cause, and the others still run.
            found.append(inputs.engine_code(engine))
    return inputs.digest(found)


def _users_files(plan: RunPlan) -> dict[str, str]:
    """A run that has none of these files has no entry for them."""
    specs = [*plan.selection.models, *(model.asked for model in plan.listed)]
    flagged = [flagged_options(spec.run_flags, plan.platform_of(spec).device) for spec in specs if spec.run_flags]
    named = [Path(path) for each in flagged for path in (each.adapter, each.fp8 and each.fp8.source) if path]
    flags = [replace(each, adapter="", fp8=None) for each in flagged]
    found: dict[str, object] = {
        "models file": plan.models_file and inputs.digest_of_files([plan.models_file]),
        "prompts": [spec.prompts.digest for spec in specs if spec.prompts],
        "model cards and shots": [(spec.card, spec.shots) for spec in specs if spec.card or spec.shots is not None],
        "models' tasks and flags": specs and [[spec.tasks for spec in specs], flags, inputs.digest_of_files(named)],
    }
    return {what: inputs.digest(value) for what, value in found.items() if value}
