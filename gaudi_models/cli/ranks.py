"""Running a command on its ranks: under a launcher, alone, or by starting them."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_models.base.files import prepare_file
from gaudi_models.base.options import RunOptions
from gaudi_models.cli.model_flags import check_format_flags
from gaudi_models.devices.choosing import Reservation, require_devices
from gaudi_models.devices.launch import RENDEZVOUS_VARIABLE, LocalRanks, end_with_parent, launched_world_size
from gaudi_models.devices.mode import choose_mode
from gaudi_models.errors import GaudiModelsError, OptionError, without_secrets
from gaudi_models.inputs.measurements import (
    Measurements,
    adapter_fingerprint,
    add_measurements,
    measurements_path,
    measurements_to_extend,
)
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint

if TYPE_CHECKING:
    from gaudi_models.engines.native.engine import LoadWatcher, NativeEngine
    from gaudi_models.runtime.quant.meter import Meter

logger = logging.getLogger(__name__)

Load = Callable[["LoadWatcher | None"], "NativeEngine"]
# Gets a function that loads the model, to call once its own inputs have proved sound; returns the exit status.
Work = Callable[[DecoderCheckpoint, Load], int]


def trusts_remote_code(args: argparse.Namespace) -> bool:
    return args.trust_remote_code or args.trust_remote_code_tokenizer


def run_on_ranks(args: argparse.Namespace, words: Sequence[str], options: RunOptions, work: Work) -> int:
    end_with_parent()
    launched, mode = launched_world_size(), choose_mode(options) if options.on_gaudi else ""
    if launched > 1 and args.world_size not in (None, launched):
        raise OptionError(f"--world-size {args.world_size} contradicts the launcher's {launched} ranks")
    if launched == 1:
        require_devices(options.device, args.world_size or 1, mode)
    if args.model_revision != "main" and os.path.isdir(args.model_name_or_path):
        raise OptionError("--model_revision applies to hub names, not to a folder")
    checkpoint = DecoderCheckpoint.find(
        args.model_name_or_path, args.model_revision, args.token, code=trusts_remote_code(args)
    )
    checkpoint.trusts_code = False  # Our own models run no code of the checkpoint's, and its tokenizer is told apart.
    if options.fp8 and options.fp8.measures:
        prepare_file(measurements_path(options.fp8), "dump_stats_path")
        measurements_to_extend(options.fp8, checkpoint.fingerprint(), adapter_fingerprint(options.adapter))
    if RENDEZVOUS_VARIABLE in os.environ:  # started below, by a process that holds the cards
        return _work_here(args, options, checkpoint, work)
    ranks, local_rank = (args.world_size or 1, None) if launched == 1 else (1, int(os.environ.get("LOCAL_RANK", 0)))
    with contextlib.closing(Reservation(options.device, ranks, mode, local_rank)) as reservation:
        if ranks > 1:
            return _start_ranks(args, words, options.device, reservation.environment)
        os.environ.update(reservation.environment)  # nothing has imported torch yet
        return _work_here(args, options, checkpoint, work)


def _save_measurements(args: argparse.Namespace, engine: "NativeEngine", meter: "Meter") -> None:
    maxabs, options = meter.result(engine.group), engine.backend.options
    if options.fp8 and maxabs and engine.group.rank == 0:
        fingerprint, adapter = engine.checkpoint.fingerprint(), adapter_fingerprint(options.adapter)
        path = add_measurements(options.fp8, Measurements(args.model_name_or_path, fingerprint, maxabs, adapter))
        print(f"Measured {len(maxabs)} activations for FP8: {path}", flush=True)


def _work_here(args: argparse.Namespace, options: RunOptions, checkpoint: DecoderCheckpoint, work: Work) -> int:
    metered: list[tuple[NativeEngine, Meter]] = []

    def load(watcher: "LoadWatcher | None") -> "NativeEngine":
        import torch

        from gaudi_models.engines.native.engine import NativeEngine
        from gaudi_models.runtime.quant.meter import Meter
        from gaudi_models.triage.hooks import watchable

        check_format_flags(args, checkpoint)
        if args.sdp_on_bf16:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, for every device
        deepspeed = args.parallel_strategy == "none" and RENDEZVOUS_VARIABLE not in os.environ
        measures = bool(options.fp8 and options.fp8.measures)
        engine = NativeEngine(checkpoint, watchable(options) if measures else options, None, deepspeed, watcher)
        notes = engine.notes()
        if checkpoint.gptq and engine.group.rank == 0:
            print(checkpoint.gptq, file=sys.stderr)
        if measures:
            metered.append((engine, Meter(engine.model)))
            notes.append("this run measures for FP8, with no graphs and no compiling, so its timings say little")
        if args.sdp_on_bf16 and options.on_gaudi:
            notes.append("--sdp_on_bf16 has no effect here: torch's own SDPA is not used on a Gaudi")
        for note in notes if engine.group.rank == 0 else []:
            logger.warning(note)
        return engine

    status = work(checkpoint, load)
    while metered:
        _save_measurements(args, *metered.pop(0))
    from gaudi_models.runtime.parallel.group import leave_ranks

    leave_ranks()
    return status


def _start_ranks(args: argparse.Namespace, words: Sequence[str], device: str, environment: dict[str, str]) -> int:
    # Anyone on the host can read a command line, so the token travels in the environment.
    arguments = ["-m", "gaudi_models", *_without_token(words), "--device", device]
    environment = environment | ({"HF_TOKEN": args.token} if args.token else {})

    def error_stream(rank: int, folder: Path) -> dict[str, object]:
        quiet = rank > 0 and not args.verbose_workers
        return {"stderr": (folder / f"{rank}.log").open("wb")} if quiet else {}

    with contextlib.closing(LocalRanks(arguments, args.world_size, environment, error_stream)) as ranks:
        rank, status = ranks.wait()
        if status and (log := ranks.folder / f"{rank}.log").exists():
            print(without_secrets(f"rank {rank}: {log.read_text(errors='replace')}"), end="", file=sys.stderr)
    if status < 0:
        raise GaudiModelsError(f"rank {rank} was killed by signal {-status}")
    return status


def _without_token(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if "--token" not in (before, word.partition("=")[0])]
