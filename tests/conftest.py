import itertools

import pytest

from gaudi_models.cli.main import main
from gaudi_models.errors import UnavailableError
from gaudi_models.plugin.plan import PLAN
from gaudi_models.suite.samples.specs import SMALL
from gaudi_models.suite.samples.tiny import build_tiny
from tests.hpu.host import gaudi_host  # noqa: F401

collect_ignore = ["peers"]  # unless named: see make test_peers


@pytest.fixture
def make_tiny(tmp_path):
    """A tiny checkpoint of the test's own, to configure or to break."""
    numbers = itertools.count()

    def make(family, **settings):
        folder = tmp_path / f"{family}{next(numbers)}"
        folder.mkdir()
        build_tiny(family, folder, **settings)
        return folder

    return make


@pytest.fixture(scope="session")
def leave_out(pytestconfig):
    """Ends a test that lacks network or data: a skip, unless the run may leave nothing out."""
    return pytest.skip if pytestconfig.stash[PLAN].may_leave_out else pytest.fail


@pytest.fixture(scope="session")
def real_weights(suite, leave_out):
    try:
        return suite.references.checkpoint(SMALL["llama"])
    except UnavailableError as error:
        leave_out(f"left out: {error}")


@pytest.fixture(scope="session")
def eval_data(pytestconfig):
    """The flags that name lm-eval's rows. With no folder, a run that may leave nothing out uses the hub."""
    if not (folder := pytestconfig.option.eval_data) and pytestconfig.stash[PLAN].may_leave_out:
        pytest.skip("left out: GAUDI_MODELS_EVAL_DATA is not set")
    return ["--eval-data", folder] if folder else []


@pytest.fixture
def command(capsys):
    """Runs gaudi-models in this process, and returns its exit status and output."""

    def run(*words):
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run
