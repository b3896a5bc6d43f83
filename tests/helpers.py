import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from gaudi_models.base.options import RunOptions
from gaudi_models.engines.native.engine import NativeEngine
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.passes import greedy_tokens

ROOT = Path(__file__).parent.parent
REPORTS = tempfile.TemporaryDirectory(prefix="gaudi-models-reports-")
atexit.register(REPORTS.cleanup)
PROMPTS = [[1, *range(40, 44)], [1, *range(60, 90)], [1, *range(100, 117)]]
CACHE_MODES = {
    "plain": {},
    "reuse": {"reuse_cache": True},
    "external": {"bucket_size": 16},
    "internal": {"bucket_size": 16, "bucket_internal": True},
    "reuse_internal": {"bucket_size": 16, "bucket_internal": True, "reuse_cache": True},
    "no_cache": {"use_kv_cache": False},
    "no_cache_bucketed": {"use_kv_cache": False, "bucket_size": 16},
}


def load_engine(folder, **options):
    return NativeEngine(DecoderCheckpoint(Path(folder)), RunOptions(**options))


def transformers_tokens(folder, prompts, steps):
    """One prompt at a time, so with no padding."""
    model = load_reference(DecoderCheckpoint(Path(folder)), torch.float32)
    return [greedy_tokens(model, [prompt], steps)[0] for prompt in prompts]


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))


def environment_with(**variables):
    """As a user's shell has it, with this environment's programs first. A variable set to None is unset."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    inherited["GAUDI_MODELS_REPORTS"] = REPORTS.name  # not into this run's own history
    return {name: value for name, value in (inherited | {"PATH": path} | variables).items() if value is not None}


def run_program(*words, cwd=ROOT, timeout=900, **variables):
    words, environment = list(map(str, words)), environment_with(**variables)
    return subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


@contextlib.contextmanager
def started_program(*words, cwd=ROOT, **variables):
    """Its output is one pipe. It is killed on leaving the `with`, if it still runs."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    streams["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores Ctrl-C
    with subprocess.Popen(list(map(str, words)), cwd=cwd, env=environment_with(**variables), **streams) as process:
        try:
            yield process
        finally:
            process.kill()
