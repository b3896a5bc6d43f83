"""Print the devices, versions and mode, try each fused op against plain torch, and say what to fix."""

import argparse
import contextlib
import os
from collections.abc import Iterator, Sequence

from gaudi_models.cli.parsing import add_device, add_gaudi_flags, read_platform
from gaudi_models.devices.cards import VISIBLE_VARIABLE, require_cards
from gaudi_models.devices.choosing import NO_CXX, card_memories, find_cxx, require_devices
from gaudi_models.devices.mode import MODE_VARIABLE, why_unusable
from gaudi_models.devices.software import MAIN_PACKAGES, main_versions
from gaudi_models.errors import GaudiModelsError
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.results import Status, exit_status

_VARIABLES = (MODE_VARIABLE, VISIBLE_VARIABLE, "PT_HPU_ENABLE_LAZY_COLLECTIVES", "PT_HPU_AUTOLOAD")
_SECONDS = 900


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    add_gaudi_flags(parser, default_mode="both")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    platform = read_platform(args)
    for label, fact in _facts(platform):
        print(f"{label:<31} {fact}", flush=True)
    require_devices(platform.device, 1)
    statuses, advice = [], []
    for mode in platform.modes if platform.on_gaudi else [""]:
        status, remedies = _try_mode(platform, mode)
        statuses.append(status)
        advice += [f"- in {mode} mode, {remedy}" if mode else f"- {remedy}" for remedy in remedies]
    if platform.device == "cpu" and not find_cxx():
        advice.append(f"- {NO_CXX}")
    print("\n".join(["\nTo fix:", *advice]) if advice else "\nNothing to fix.")
    return exit_status(statuses)


def _facts(platform: Platform) -> Iterator[tuple[str, str]]:
    versions = main_versions()
    if deepspeed := versions.get("deepspeed"):
        versions["deepspeed"] += " (Habana's fork)" if "+hpu" in deepspeed else " (upstream, not Habana's fork)"
    yield from ((package, versions.get(package, "not installed")) for package in MAIN_PACKAGES)
    yield from ((name, repr(os.environ[name]) if name in os.environ else "not set") for name in _VARIABLES)
    try:
        yield "Gaudi cards", ", ".join(map(str, require_cards()))
    except GaudiModelsError as error:
        yield "Gaudi cards", str(error)
    if platform.device == "cuda":
        yield "GPUs", ", ".join(f"{memory / 2**30:.0f} GB" for memory in card_memories("cuda")) or "none"
    yield "Device", platform.device


def _try_mode(platform: Platform, mode: str) -> tuple[Status, list[str]]:
    """The verdict, and what to do. Each mode needs a process of its own."""
    from gaudi_models.engines.workers.pool import RankPool
    from gaudi_models.triage.op_checks import try_ops

    if reason := why_unusable(platform.device, mode):
        print(f"\n{platform.device} {mode}: not run: {reason}")
        return Status.NOT_RUN, [reason] if platform.hpu_mode else []
    options = platform.bare_options(mode)
    try:
        with contextlib.closing(RankPool(1, platform.device, mode)) as pool:
            [report] = pool.call(try_ops, options, seconds=_SECONDS)
    except GaudiModelsError as error:
        print(f"\n{platform.device} {mode}: could not run", getattr(error, "logs", ""), sep="\n")
        return Status.ERROR, [str(error)]
    print(f"\n{report.device}, {report.total_memory / 2**30:.0f} GB", *report.notes, sep="\n  ")
    for op in report.ops:
        print(
            f"  {op.name:<31} {op.dtype:<9} {f'WRONG  {op.problem}' if op.problem else f'ok     off by {op.error:.0e}'}"
        )
    remedies = [f"{op.remedy}: {op.name} is wrong in {op.dtype}" for op in report.ops if op.problem]
    return Status.REGRESSION if remedies else Status.PASS, remedies
