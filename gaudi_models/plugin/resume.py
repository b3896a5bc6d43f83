"""The start of a run's record: its inputs, and with --resume what it takes over."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from gaudi_models.devices.choosing import card_memories
from gaudi_models.plugin.plan import PLAN
from gaudi_models.report import inputs
from gaudi_models.report.resuming import resumed
from gaudi_models.report.writing import git_says, new_run
from gaudi_models.suite.results import Run
from gaudi_models.suite.samples.specs import NAMED

# Those of pytest's own options that choose tests, or that change how one ends.
_PYTEST_OPTIONS = "keyword markexpr deselect ignore ignore_glob override_ini pythonwarnings runxfail lf".split()


def started_run(config: pytest.Config, folder: Path) -> tuple[Run, list[str]]:
    """The run before its first test, and the lines that say what it resumed."""
    plan = config.stash[PLAN]
    shard = "{}/{}".format(*plan.shard) if plan.shard != (1, 1) else ""
    run = new_run(plan.selection.platform, config.rootpath)
    run = replace(run, plant=plan.fault or "", shard=shard, inputs=_inputs(config))
    return resumed(folder, run, [*NAMED.values(), *plan.selection.models]) if config.option.resume else (run, [])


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
        "engine's code and libraries": inputs.engine_code(platform.engine),
        "planted fault's code": inputs.module_code(plan.fault) if plan.fault else "",
        "baselines and known failures": inputs.digest_of_files([plan.baselines], (".json",)),
        "lm-eval data": inputs.digest_of_files([Path(option.eval_data)]) if option.eval_data else "",
        "options": inputs.digest(options),
        "host": inputs.host(card_memories(plan.device) if plan.cards else []),
        **inputs.environment(),
    }
