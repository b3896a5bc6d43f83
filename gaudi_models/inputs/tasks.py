"""lm-eval's own task definitions. With a data folder, only the source of their rows changes."""

import logging
import subprocess
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import lm_eval.evaluator
import lm_eval.tasks
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from gaudi_models.base.files import read_json_lines
from gaudi_models.errors import GaudiModelsError, OptionError, UnavailableError, first_line
from gaudi_models.inputs import DATA_VARIABLE

_SPLIT_KEYS = ("training_split", "validation_split", "test_split", "fewshot_split")

# lm-eval gives this advice for every task whose rows come from a data folder, and it does not apply to them.
logging.getLogger("lm_eval.api.task").addFilter(lambda record: "Custom kwargs can be passed" not in str(record.msg))


def load_tasks(
    names: list[str], data_folder: str | None, metadata: dict[str, Any] | None = None, needs_examples: bool = False
) -> tuple[list[Any], TaskManager]:
    """Tasks and groups, ready for `evaluate`. A folder holds `<task>/<split>.jsonl`."""
    if data_folder and not Path(data_folder).is_dir():
        raise OptionError(f"--eval-data (or {DATA_VARIABLE}): {data_folder} is not a folder")
    manager = _task_manager(names, metadata)
    loaded: list[Any] = []
    for name in names:
        if name not in manager.task_index:
            raise OptionError(f"--tasks: lm-eval has no task named {name!r}")
        files = sorted(Path(data_folder, name).glob("*.jsonl")) if data_folder else []
        if needs_examples and len(files) == 1:
            raise OptionError(f"--num_fewshot: {files[0].parent} has no split to take examples from")
        found = _from_files(manager, name, files) if files else _from_hub(manager, name, data_folder)
        loaded += [found["groups"][name]] if name in found["groups"] else found["tasks"].values()
    return loaded, manager


def evaluate(model: Any, tasks: list[Any], manager: TaskManager, describes_host: bool = False, **asked: Any) -> Any:
    """`asked` are keywords of `simple_evaluate`. Describing the host is slow, and only a results file needs it."""
    skipped: dict[str, Any] = {} if describes_host else {"add_env_info": lambda results: None}
    with patch.multiple(lm_eval.evaluator, create=True, get_git_commit_hash=_commit, **skipped):
        return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **asked)


def _commit() -> str | None:
    """lm-eval's own lets git print "fatal" outside a repository."""
    status, printed = subprocess.getstatusoutput("git describe --always 2>/dev/null")
    return None if status else printed


def _task_manager(names: list[str], metadata: dict[str, Any] | None) -> TaskManager:
    """Indexing all of lm-eval's definitions takes ten seconds, so the likely folders are tried first."""
    root = Path(lm_eval.tasks.__file__).parent
    likely = [path for path in root.iterdir() if path.is_dir() and any(n.startswith(path.name) for n in names)]
    manager = TaskManager(include_path=likely, include_defaults=False, metadata=metadata)
    return manager if set(names) <= set(manager.all_subtasks) else TaskManager(metadata=metadata)


def _from_hub(manager: TaskManager, name: str, data_folder: str | None) -> Any:
    try:
        return manager.load(name)
    except Exception as error:  # datasets passes on whatever its HTTP library raises
        local = f"{data_folder} has no {name}/*.jsonl" if data_folder else f"--eval-data or {DATA_VARIABLE} is not set"
        raise UnavailableError(f"no data for {name}: {local}, and the hub failed ({first_line(error)})") from error


def _from_files(manager: TaskManager, name: str, files: list[Path]) -> Any:
    if name not in manager.all_subtasks:
        raise OptionError(f"--eval-data serves single tasks, and {name} is a group; name its tasks")
    definition = load_yaml(manager.task_index[name].yaml_path, resolve_func=True)
    splits = {path.stem: _read_split(path) for path in files}
    scored = definition.get("test_split") or definition.get("validation_split")
    if scored not in splits:
        raise GaudiModelsError(f"{files[0].parent} has no {scored}.jsonl, the split that {name} scores")

    def local_rows(**_: Any) -> datasets.DatasetDict:
        return datasets.DatasetDict(splits)

    absent = {key: None for key in _SPLIT_KEYS if definition.get(key) not in splits}
    try:
        return manager.load([definition | absent | {"custom_dataset": local_rows}])
    except Exception as error:  # a missing column surfaces from a template or from the task's own code
        raise GaudiModelsError(f"{files[0].parent}: the rows do not fit {name} ({first_line(error)})") from error


def _read_split(path: Path) -> datasets.Dataset:
    rows = read_json_lines(path)
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise GaudiModelsError(f"{path}: expected one JSON object on each line")
    try:
        return datasets.Dataset.from_list(rows)
    except (ValueError, TypeError) as error:
        raise GaudiModelsError(f"{path}: a column changes its type ({first_line(error)})") from error
