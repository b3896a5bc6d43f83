"""vLLM, started anew for each case's settings."""

import hashlib
import itertools
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from gaudi_models.base.options import EMULATED, OF_A_SERVER, RunOptions
from gaudi_models.base.traffic import Wave
from gaudi_models.devices.cards import require_cards
from gaudi_models.devices.compilations import compilations_in
from gaudi_models.devices.launch import RANK_VARIABLES, SCRATCH_VARIABLE, USERS_PATH_VARIABLE, show_package, threads_for
from gaudi_models.engines.protocol import (
    Compiled,
    EngineChoice,
    Exchange,
    Launch,
    Profile,
    Reply,
    Server,
    ServerFailure,
    Setup,
)
from gaudi_models.engines.serving.engine import ServerEngine
from gaudi_models.engines.serving.process import ServerProcess
from gaudi_models.engines.serving.vllm_gaudi import (
    Versions,
    emulators_gap,
    gaudi_environment,
    unwarmed_buckets,
    versions_in,
)
from gaudi_models.errors import GaudiModelsError, first_broken
from gaudi_models.inputs.text import positions_of

_BLOCK, _CHUNK = 128, 256  # tokens
_CONTEXT_ON_A_CPU, _SMALL_CONTEXT_ON_A_CPU, _CACHE_BYTES_ON_A_CPU = 4096, 1024, 2**30
_EMULATED_ROWS, _EMULATED_BLOCKS = 64, 128  # Warm-up runs every bucket, and the host holds the cache.
_SERVED_NAME = "model"
_MAPPED = "device dtype hpu_mode emulated_card emulated_release graphs compile bucket_size engine_rounds".split()
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


class VllmEngine(ServerEngine):
    starts_a_server = True
    _running: ClassVar[list[ServerProcess]] = []  # at most one, since it holds the cards

    def __init__(self, process: ServerProcess, setup: Setup, folder: Path) -> None:
        self._process, self._folder = process, folder
        self._compiled: list[Compiled] = []
        super().__init__(process.connection, setup)

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        options, heads = setup.options, setup.checkpoint().num_heads
        mapped = {name: getattr(options, name) for name in (*_MAPPED, *OF_A_SERVER)}
        return first_broken(
            (not options.on_gaudi or options.dtype == "bfloat16", "on a Gaudi it runs every model in bf16"),
            (options.device != EMULATED or not options.fp8_cache, "Neural Compressor's FP8 cache is not emulated"),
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
        caveats = _caveats(setup)
        folder = Path(tempfile.mkdtemp(prefix="vllm-", dir=os.environ.get(SCRATCH_VARIABLE)))
        cls._running.append(process := ServerProcess(command, serving_environment(setup, folder), like, log))
        try:
            process.wait_until_up()
        except GaudiModelsError as error:
            raise _gap_in(process, setup) or GaudiModelsError("; ".join([str(error), *caveats])) from None
        return cls(process, setup, folder)

    def send(self, waves: Sequence[Wave]) -> Exchange:
        self.profile()
        self._compiled = []
        return replace(super().send(waves), compiled=self._compiled)

    def _send(self, waves: Sequence[Wave]) -> list[list[Reply]]:
        if not self._sender.profile.counts_compilations:
            return super()._send(waves)
        marks = [self._mark()]
        with self._saved_if_it_fails():
            replies = self._sender.send(waves, lambda: marks.append(self._mark()))
        said = self._process.said_since
        self._compiled = [
            Compiled(after - before, unwarmed_buckets(said(start).removesuffix(said(end))))
            for (before, start), (after, end) in itertools.pairwise(marks)
        ]
        return replies

    def _mark(self) -> tuple[int, int]:
        return compilations_in(self._folder), self._process.log.stat().st_size

    def _explained(self, error: ServerFailure, saved: str) -> GaudiModelsError:
        words = [str(error), *self._process.last_words(), *_caveats(self._setup), saved]
        return _gap_in(self._process, self._setup) or type(error)("; ".join(words))

    def _described(self, stated: Profile) -> Profile:
        options, software = self._setup.options, stated.software or "vLLM"
        if options.on_gaudi:
            software += f" with vllm-gaudi {_versions(self._setup).plugin}"
        # If warm-up is skipped, or leaves no trace in the metrics, a count of 0 would mean nothing.
        is_warm = (options.graphs or options.compile) and "Warmup finished" in self._process.said_since(0)
        return replace(
            stated,
            name=f"{software} on {device_name(options)}",
            counts_compilations=is_warm and compilations_in(self._folder) > 0,
            notes=_caveats(self._setup),
        )

    def _server_for_scripts(self) -> Server:
        """Its port goes when it stops."""
        return replace(self._connection.server, base_url="")


def device_name(options: RunOptions) -> str:
    """Thresholds hold for one kind of card, and the client opens none."""
    if options.device == EMULATED:
        return f"{EMULATED} ({options.emulated_card}, release {options.emulated_release})"
    return require_cards()[0].board if options.device == "hpu" else options.device


def _python(setup: Setup) -> str:
    assert setup.engine.launch
    return setup.engine.launch.python or sys.executable


def _versions(setup: Setup) -> Versions:
    return versions_in(_python(setup), os.environ.get(USERS_PATH_VARIABLE, ""))


def _caveats(setup: Setup) -> list[str]:
    versions = _versions(setup) if setup.options.on_gaudi else None
    return [versions.caveat] if versions and versions.caveat and setup.options.device == EMULATED else []


def _gap_in(process: ServerProcess, setup: Setup) -> GaudiModelsError | None:
    """That is no fault of the server's, so it is no regression."""
    if setup.options.device != EMULATED or not (gap := emulators_gap(process.complaints())):
        return None
    words = [f"vllm-gaudi needs what the emulated card lacks ({gap})", *_caveats(setup), f"its log is {process.log}"]
    return GaudiModelsError("; ".join(words))


def serving_command(setup: Setup, launch: Launch) -> list[str]:
    """The user's own flags come last, and so win."""
    options, context = setup.options, launch.client.context
    is_emulated = options.device == EMULATED
    if (options.device == "cpu" or is_emulated) and context == Server.context:
        context = _SMALL_CONTEXT_ON_A_CPU if options.small_cache or is_emulated else _CONTEXT_ON_A_CPU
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
    if is_emulated:
        blocks = flags["num-gpu-blocks-override"] or max(_EMULATED_BLOCKS, 2 * context // _BLOCK)
        flags |= {"max-num-seqs": min(_EMULATED_ROWS, context), "num-gpu-blocks-override": blocks}
    words = [[f"--{name}"] + ([] if value is True else [str(value)]) for name, value in flags.items() if value]
    program = [_python(setup), "-m", "vllm.entrypoints.cli.main", "serve", setup.folder]
    return [*program, *(word for each in words for word in each), *launch.flags]


def serving_environment(setup: Setup, folder: Path) -> dict[str, str]:
    """`folder` is the server's own. vLLM starts its ranks itself, and must not take itself for one of ours."""
    options = setup.options
    found = {name: value for name, value in os.environ.items() if name not in (*RANK_VARIABLES, "VLLM_API_KEY")}
    found["PYTHONPATH"] = show_package(folder, found.pop(USERS_PATH_VARIABLE, ""))
    found["PATH"] = os.pathsep.join([os.path.dirname(_python(setup)), found["PATH"]])
    found["OMP_NUM_THREADS"] = str(threads_for(setup.world_size))
    usual = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if options.device == "cpu" else {}
    return _QUIET | usual | found | (gaudi_environment(options, folder) if options.on_gaudi else {})
