"""The tests that the plugin supplies to a repository that has none for a gate."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.listed import ListedModel
from gaudi_models.suite.results import Outcome, Status

if TYPE_CHECKING:
    from gaudi_models.suite.session import Suite

ExpectPass = Callable[[Outcome], None]


def test_opening(unopened_model: ListedModel, expect_pass: ExpectPass) -> None:
    expect_pass(Outcome(Status.ERROR, unopened_model.trouble))


def test_outputs(suite: "Suite", output_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_outputs(output_case))


def test_lm_eval(suite: "Suite", eval_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_scores(eval_case))


def test_throughput(suite: "Suite", throughput_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_throughput(throughput_case))


def test_cost(suite: "Suite", cost_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_cost(cost_case))


def test_training(suite: "Suite", training_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_training(training_case))


def test_segmentation(suite: "Suite", segmentation_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_segmentation(segmentation_case))


def test_segmentation_throughput(suite: "Suite", segmentation_throughput_case: Case, expect_pass: ExpectPass) -> None:
    expect_pass(suite.check_throughput(segmentation_throughput_case))
