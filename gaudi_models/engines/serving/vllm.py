"""vLLM, started anew for each case's settings."""

import hashlib
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from gaudi_models.base.options import EMULATED, OF_A_SERVER, RunOptions
from gaudi_models.devices.cards import require_cards
from gaudi_models.devices.launch import RANK_VARIABLES, USERS_PATH_VARIABLE, threads_for
from gaudi_models.engines.protocol import EngineChoice, Launch, Profile, Server, Setup
from gaudi_models.engines.serving.engine import ServerEngine
from gaudi_models.engines.serving.process import ServerProcess
from gaudi_models.errors import first_broken
from gaudi_models.inputs.text import positions_of

_BLOCK, _CHUNK = 128, 256  # tokens
_CONTEXT_ON_A_CPU, _SMALL_CONTEXT_ON_A_CPU, _CACHE_BYTES_ON_A_CPU = 4096, 1024, 2**30
_SERVED_NAME = "model"
_MAPPED = ("device", "dtype", "hpu_mode", "graphs", "compile", "bucket_size", "engine_rounds")
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


class VllmEngine(ServerEngine):
    starts_a_server = True
    _running: ClassVar[list[ServerProcess]] = []  # at most one, since it holds the cards

    def __init__(self, process: ServerProcess, setup: Setup) -> None:
        self._process = process
        super().__init__(process.connection, setup)

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        options, heads = setup.options, setup.checkpoint().num_heads
        mapped = {name: getattr(options, name) for name in (*_MAPPED, *OF_A_SERVER)}
        return first_broken(
            (options.device != EMULATED, "it is not driven on the emulated card"),
            (options == RunOptions(attention="flash", **mapped), "it has no flag for this kernel or cache mode"),
            (options.on_gaudi or not options.bucket_size, "only on a Gaudi does it have a choice of buckets"),
            (options.device != "cpu" or not options.graphs, "it has no graphs on a CPU"),
            (heads % setup.world_size == 0, f"it cannot split {heads} attention heads over {setup.world_size} ranks"),
        )

    @classmethod
    def identity(cls, choice: EngineChoice) -> str:
        """The case id has the cache's settings, and the device's name has the version."""
        assert choice.launch
        return " ".join(choice.launch.flags)

    @classmethod
    def open(cls, setup: Setup, spare: ServerEngine | None = None) -> ServerEngine:
        is_alike = isinstance(spare, VllmEngine) and replace(spare._setup, reports=setup.reports) == setup
        if is_alike and cls._running[0].is_running:
            return super().open(setup, spare)
        while cls._running:
            cls._running.pop().stop()
        launch = setup.engine.launch
        assert launch
        command, like = serving_command(setup, launch), replace(launch.client, model=_SERVED_NAME)
        if setup.options.chunked_prefill and not any("batched" in word for word in launch.flags):
            like = replace(like, token_budget=like.token_budget or _CHUNK)
        name = re.sub(r"\W+", "_", Path(setup.folder).name)[:40]
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{hashlib.sha256(repr(command).encode()).hexdigest()[:6]}"
        log = Path(setup.reports, "logs", f"vllm-{name}-{stamp}-{os.getpid()}.log")
        cls._running.append(process := ServerProcess(command, serving_environment(setup), like, log))
        process.wait_until_up()
        return cls(process, setup)

    def last_words(self) -> list[str]:
        return self._process.last_words()

    def _name(self, stated: Profile) -> str:
        return f"{stated.software or 'vLLM'} on {device_name(self._setup.options.device)}"

    def _server_for_scripts(self) -> Server:
        """Its port goes when it stops."""
        return replace(self._connection.server, base_url="")


def device_name(device: str) -> str:
    """Thresholds hold for one kind of card, and the client opens none."""
    return require_cards()[0].board if device == "hpu" else device


def serving_command(setup: Setup, launch: Launch) -> list[str]:
    """The user's own flags come last, and so win."""
    options, context = setup.options, launch.client.context
    if options.device == "cpu" and context == Server.context:
        context = _SMALL_CONTEXT_ON_A_CPU if options.small_cache else _CONTEXT_ON_A_CPU
    context = min(context, positions_of(setup.checkpoint()) or context)
    flags: dict[str, object] = {
        "served-model-name": _SERVED_NAME,
        "tensor-parallel-size": setup.world_size,
        "dtype": options.dtype,
        "max-model-len": context,
        "block-size": _BLOCK,
        "enforce-eager": not (options.graphs or options.compile),
        f"{'' if options.prefix_cache else 'no-'}enable-prefix-caching": True,
        f"{'' if options.chunked_prefill else 'no-'}enable-chunked-prefill": True,
        "max-num-batched-tokens": min(_CHUNK, context) if options.chunked_prefill else context,
        "max-num-seqs": min(_CHUNK // 2, context),  # vLLM wants a token of the budget for each.
        # One long request fits, and a few short ones fill it.
        "num-gpu-blocks-override": options.small_cache and 3 * -(-context // _BLOCK) // 2 + 1,
        "kv-cache-dtype": options.fp8_cache and ("fp8_inc" if options.on_gaudi else "fp8"),
        "enable-prompt-tokens-details": True,
        "trust-remote-code": setup.trusts_code,
    }
    if options.device == "cpu":  # It would take nine tenths of the host's memory.
        flags |= {"kv-cache-memory-bytes": _CACHE_BYTES_ON_A_CPU, "gpu-memory-utilization": 0.1}
    words = [[f"--{name}"] + ([] if value is True else [str(value)]) for name, value in flags.items() if value]
    program = [launch.python or sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", setup.folder]
    return [*program, *(word for each in words for word in each), *launch.flags]


def serving_environment(setup: Setup) -> dict[str, str]:
    """vLLM starts ranks of its own, and must not take itself for one of ours."""
    assert setup.engine.launch
    found = {name: value for name, value in os.environ.items() if name not in (*RANK_VARIABLES, "VLLM_API_KEY")}
    found["PYTHONPATH"] = found.pop(USERS_PATH_VARIABLE, "")
    found["PATH"] = os.pathsep.join([os.path.dirname(setup.engine.launch.python or sys.executable), found["PATH"]])
    found["OMP_NUM_THREADS"] = str(threads_for(setup.world_size))
    usual = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if setup.options.device == "cpu" else {}
    return _QUIET | usual | found | ({"VLLM_BUCKETING_STRATEGY": "lin"} if setup.options.bucket_size else {})
