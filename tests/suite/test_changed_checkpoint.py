"""A changed checkpoint is called that, whether its baseline holds a whole fingerprint or a partial one."""

import shutil
from dataclasses import replace

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.baseline import OutputBaseline
from gaudi_models.suite.case import Case
from gaudi_models.suite.gates.training import TrainingBaseline
from gaudi_models.suite.outcome import Outcome, Status
from gaudi_models.suite.references import References
from gaudi_models.suite.session import temporary_suite
from gaudi_models.suite.store import BaselineStore
from gaudi_models.suite.subjects import TINY, Subject
from gaudi_models.suite.target import Target
from tests.edits import edit_middle_rows
from tests.helpers import ROOT, edit_json

SHIPPED = BaselineStore(ROOT / "baselines")
CHANGES = {
    "rows": edit_middle_rows,
    "template": lambda folder: edit_json(folder / "tokenizer_config.json", chat_template="{{ messages }}"),
}
FAILED = Outcome(Status.REGRESSION, "wrong")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY["gemma"].checkpoint().folder, tmp_path / "model")


def stored_for(subject, tmp_path, whole=False, kind=OutputBaseline):
    store, baseline = BaselineStore(tmp_path / "baselines"), SHIPPED.read(kind, "gemma-tiny")
    fingerprint = subject.checkpoint().fingerprint()[: None if whole else 16]
    store.write(subject.name, replace(baseline, origin=replace(baseline.origin, fingerprint=fingerprint)))
    return store


def after_a_failure(store, subject, tmp_path, ask=References.outputs):
    references = References(store, tmp_path, update=False)
    return references.confirmed(lambda: ask(references, subject, subject.checkpoint()) and FAILED)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_checkpoint_of_the_suite_is_no_regression(folder, tmp_path, change, whole):
    subject = Subject("gemma", "full", str(folder), "stand_in")
    store = stored_for(subject, tmp_path, whole)
    CHANGES[change](folder)
    with pytest.raises(GaudiModelsError, match=r"has changed since.*make baselines"):
        after_a_failure(store, subject, tmp_path)


@pytest.mark.parametrize(
    ("kind", "ask"), [(OutputBaseline, References.outputs), (TrainingBaseline, References.training)]
)
def test_a_failure_stands_while_transformers_confirms_the_reference(folder, tmp_path, kind, ask):
    subject = Subject("gemma", "full", str(folder), "stand_in")
    store = stored_for(subject, tmp_path, kind=kind)
    assert after_a_failure(store, subject, tmp_path, ask) == FAILED
    edit_middle_rows(folder)
    with pytest.raises(GaudiModelsError, match="has changed"):
        after_a_failure(store, subject, tmp_path, ask)


def test_a_changed_custom_checkpoint_is_judged_by_a_new_reference(folder, tmp_path):
    subject = Subject("gemma", "custom", str(folder), "model")
    store = stored_for(subject, tmp_path)
    edit_middle_rows(folder)
    with temporary_suite(Target(), baselines=store.folder, workloads=["mixed"]) as suite:
        outcome = suite.check_outputs(Case(subject))
    assert (outcome.status, "has changed" in outcome.summary) == (Status.PASS, True), outcome.summary
