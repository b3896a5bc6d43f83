import contextlib

import pytest

from gaudi_models.engines.protocol import EngineChoice, Server
from gaudi_models.engines.workers import jobs
from gaudi_models.engines.workers.crew import Workers
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.samples.specs import custom_spec
from gaudi_models.suite.samples.tiny import build_tiny
from gaudi_models.suite.session import temporary_suite
from tests.serving.scripted import serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    build_tiny("llama", made := tmp_path_factory.mktemp("served"), rope_scaling=None, rope_theta=10000.0)
    return made


@pytest.fixture
def in_this_process(monkeypatch, tmp_path):
    """The client needs no rank of its own, which takes seconds to start."""
    monkeypatch.setattr(Workers, "caller", lambda *_: lambda job, *arguments: [job(*arguments)])
    monkeypatch.setenv("GAUDI_MODELS_REPORTS", str(tmp_path / "reports"))
    yield
    jobs.loaded.drop()


@pytest.fixture
def flags_for(in_this_process, folder):
    """Starts a scripted server, and returns the flags that name it."""
    with contextlib.ExitStack() as stack:

        def start(scripted):
            url = stack.enter_context(serving(scripted))
            return ["--model", folder, "--engine", "openai", "--base-url", url, "--server-dtype", "float32"]

        yield start


@pytest.fixture
def judged(in_this_process, folder):
    """Returns the outcome of one workload on a scripted server."""

    def judge(scripted, workload, **server):
        with serving(scripted) as url:
            engine = EngineChoice("openai", server=Server(url, dtype="float32", **server))
            with temporary_suite(Platform(engine=engine)) as suite:
                return suite.check_outputs(Case(custom_spec(str(folder)), dtype="float32", workload=workload).plain())

    return judge
