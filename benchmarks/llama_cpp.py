"""llama.cpp's server on this host's loopback."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import time

import requests

PROGRAM = shutil.which("llama-server")
MISSING = "llama-server is not on PATH; conda-forge's llama.cpp has it"
KEY = secrets.token_hex()


@contextlib.contextmanager
def llama_server(model_file, *flags):
    """Yields its address."""
    assert PROGRAM, MISSING
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [PROGRAM, "-m", model_file, "--host", "127.0.0.1", "--port", str(port), "-c", "2048", *flags]
    with subprocess.Popen(command, env=os.environ | {"LLAMA_API_KEY": KEY}, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(url := f"http://127.0.0.1:{port}"):
                assert process.poll() is None, "llama-server ended"
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def describe():
    """A build for any x86 processor, as conda-forge's is, takes several times as long below 32 bits."""
    version = re.search(r"(?m)^version: (.*)", _output("--version"))[1]
    # With no model to read, it prints what it was built for and ends.
    log = _output("-m", os.devnull, "--host", "127.0.0.1", "--port", "0")
    vectors = [name for name in ("AVX2", "AVX512", "NEON") if f" {name} = 1" in log]
    built_for = " and ".join(vectors) or "NO WIDE VECTORS, so it is no fair peer: build it on this host"
    return f"llama.cpp {version}, built with {built_for}"


def completing(url, request):
    """A contender for a request of one row. No earlier prompt is reused."""
    [prompt] = request.prompts
    body = {"prompt": prompt, "n_predict": request.max_new_tokens, "temperature": 0, "top_k": 1}
    body |= {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}

    def generate():
        reply = requests.post(f"{url}/completion", json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=600)
        reply.raise_for_status()
        return [reply.json()["tokens"]]

    return generate


def _is_ready(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=10).ok
    return False


def _output(*flags):
    done = subprocess.run([PROGRAM, *flags], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr
