import pytest

from gaudi_models.cli.main import main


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
