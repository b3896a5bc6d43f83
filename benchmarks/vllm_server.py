"""vLLM's server on this host's loopback, started as the suite starts it, and compiled."""

import contextlib
import tempfile
from pathlib import Path

import psutil
import requests

from gaudi_models.base.options import RunOptions
from gaudi_models.engines.protocol import EngineChoice, Launch, Server, Setup
from gaudi_models.engines.serving.process import ServerProcess
from gaudi_models.engines.serving.vllm import serving_command, serving_environment


@contextlib.contextmanager
def vllm_completing(python, checkpoint, dtype, request, scratch):
    """Yields a contender. Its processes sleep between their turns, since an idle worker spins."""
    launch, folder = Launch(Server(""), python), Path(tempfile.mkdtemp(dir=scratch))
    options = RunOptions(dtype=dtype, attention="flash", compile=True)
    setup = Setup(str(checkpoint.folder), options, engine=EngineChoice("vllm", launch=launch))
    others = set(psutil.Process().children(recursive=True))
    command, environment = serving_command(setup, launch), serving_environment(setup, folder)
    server = ServerProcess(command, environment, launch.client, folder / "vllm.log")
    body = {"prompt": request.prompts, "max_tokens": request.max_new_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}

    def signal_all(action):
        for process in set(psutil.Process().children(recursive=True)) - others:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def generate():
        signal_all(psutil.Process.resume)
        reply = requests.post(f"{server.connection.server.base_url}/completions", json=body, timeout=600)
        signal_all(psutil.Process.suspend)
        reply.raise_for_status()
        return [choice["token_ids"] for choice in reply.json()["choices"]]

    try:
        server.wait_until_up()
        yield generate
    finally:
        signal_all(psutil.Process.resume)
        server.stop()
