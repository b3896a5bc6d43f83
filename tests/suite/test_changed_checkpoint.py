"""A changed checkpoint is called that, whether its baseline holds a whole fingerprint or a partial one."""

import shutil
from dataclasses import replace

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.gates.outdated import still_holds
from gaudi_models.suite.reference.stored import StoredReferences
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.samples.specs import TINY, ModelSpec
from gaudi_models.suite.session import temporary_suite
from gaudi_models.suite.store.folder import BaselineStore
from gaudi_models.suite.store.formats import OutputBaseline, TrainingBaseline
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


def stored_for(spec, tmp_path, whole=False, kind=OutputBaseline):
    store, baseline = BaselineStore(tmp_path / "baselines"), SHIPPED.read(kind, "gemma-tiny")
    fingerprint = spec.checkpoint().fingerprint()[: None if whole else 16]
    store.write(spec.name, replace(baseline, origin=replace(baseline.origin, fingerprint=fingerprint)))
    return store


def after_a_failure(store, spec, tmp_path, ask=StoredReferences.outputs):
    references = StoredReferences(store, tmp_path, update=False)
    return references.confirmed(lambda: ask(references, spec, spec.checkpoint()) and FAILED, still_holds)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_checkpoint_of_the_suite_is_no_regression(folder, tmp_path, change, whole):
    spec = ModelSpec("gemma", "full", str(folder), "stand_in")
    store = stored_for(spec, tmp_path, whole)
    CHANGES[change](folder)
    with pytest.raises(GaudiModelsError, match=r"has changed since.*gaudi-models baselines record"):
        after_a_failure(store, spec, tmp_path)


@pytest.mark.parametrize(
    ("kind", "ask"), [(OutputBaseline, StoredReferences.outputs), (TrainingBaseline, StoredReferences.training)]
)
def test_a_failure_stands_while_transformers_confirms_the_reference(folder, tmp_path, kind, ask):
    spec = ModelSpec("gemma", "full", str(folder), "stand_in")
    store = stored_for(spec, tmp_path, kind=kind)
    assert after_a_failure(store, spec, tmp_path, ask) == FAILED
    edit_middle_rows(folder)
    with pytest.raises(GaudiModelsError, match="has changed"):
        after_a_failure(store, spec, tmp_path, ask)


def test_a_changed_custom_checkpoint_is_judged_by_a_new_reference(folder, tmp_path):
    spec = ModelSpec("gemma", "custom", str(folder), "model")
    store = stored_for(spec, tmp_path)
    edit_middle_rows(folder)
    with temporary_suite(Platform(), baselines=store.folder, workloads=["mixed"]) as suite:
        outcome = suite.check_outputs(Case(spec))
    assert (outcome.status, "has changed" in outcome.summary) == (Status.PASS, True), outcome.summary
