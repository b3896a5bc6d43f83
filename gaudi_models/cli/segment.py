"""Find what the prompts name in a picture, with CLIPSeg: write masks and an overlay, and print the throughput."""

import argparse
import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gaudi_models.base.files import prepare_folder, printable, refuse_to_overwrite
from gaudi_models.base.options import DTYPES, EMULATED_TIMINGS, RunOptions
from gaudi_models.cli.parsing import add_device, add_flag, add_gaudi_flags, add_switch, at_least, emulation
from gaudi_models.devices.choosing import Reservation, require_devices, resolve_device
from gaudi_models.devices.mode import choose_mode
from gaudi_models.errors import OptionError, require_extra
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.segmentation import DEFAULT_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add_flag(parser, "--image", "--image_path", required=True, metavar="FILE")
    add_flag(parser, "--prompt", **several, metavar="TEXT", help="what to find; each gets a mask")
    add_flag(parser, "--prompt_image", **several, metavar="FILE", help="a picture of what to find")
    add_flag(parser, "--model_name_or_path", "--model", default=DEFAULT_MODEL, metavar="M", help="default: %(default)s")
    add_flag(parser, "--token", help="a hub token; HF_TOKEN works too")
    add_flag(parser, "--output_dir", default="segmentation", metavar="DIR", help="default: %(default)s")
    add_flag(parser, "--threshold", type=float, default=0.5, help="the probability at a mask's edge (default: 0.5)")
    add_device(parser)
    add_flag(parser, "--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    add_flag(parser, "--bf16", dest="dtype", action="store_const", const="bfloat16", help="as is the default")
    add_switch(parser, "--use_hpu_graphs", "capture each part and replay it (on a CPU: compile it)", "--use_graphs")
    add_switch(parser, "--torch_compile", "compile each part")
    add_gaudi_flags(parser, default_mode="PT_HPU_LAZY_MODE, else lazy for graphs, else eager")
    add_flag(parser, "--warmup", type=at_least(0), default=3, help="untimed runs")
    add_flag(parser, "--n_iterations", type=at_least(1), default=5, help="timed runs")


def run(args: argparse.Namespace, words: Sequence[str]) -> int:
    if not (args.prompt or args.prompt_image) or not all(map(str.strip, args.prompt)):
        raise OptionError("segment needs a --prompt that is not empty, or a --prompt_image")
    if not 0 < args.threshold < 1:
        raise OptionError("--threshold must be between 0 and 1")
    refuse_to_overwrite(_outputs(args), map(os.path.expanduser, (args.image, *args.prompt_image)))
    require_extra("segment", "segment")
    device = resolve_device(args.device)
    fast_path = {"graphs": args.use_hpu_graphs, "compile": args.torch_compile, "hpu_mode": args.hpu_mode or ""}
    options = RunOptions(device, args.dtype, **fast_path, **emulation(args, device))
    require_devices(device, 1)
    with contextlib.closing(Reservation(device, 1, choose_mode(options) if options.on_gaudi else "")) as reservation:
        os.environ.update(reservation.environment)  # nothing has imported torch yet
        _segment(args, options)
    return 0


def _names(args: argparse.Namespace) -> list[str]:
    return [*args.prompt, *(Path(name).stem for name in args.prompt_image)]


def _outputs(args: argparse.Namespace) -> list[Path]:
    """Each prompt's mask, then the overlay."""
    labels = (re.sub(r"\W+", "_", name)[:40].strip("_") for name in _names(args))
    endings = [*(f"mask{number}-{label}" for number, label in enumerate(labels, 1)), "overlay"]
    return [Path(args.output_dir) / f"{Path(args.image).stem}-{ending}.png" for ending in endings]


def _segment(args: argparse.Namespace, options: RunOptions) -> None:
    from tqdm import trange

    from gaudi_models.runtime.segmentation.images import COLOURS, mask_of, overlay, read_image, write_png

    image, *pictures = (read_image(Path(name).expanduser()) for name in (args.image, *args.prompt_image))
    prepare_folder(Path(args.output_dir))
    checkpoint = Checkpoint.find(args.model_name_or_path, token=args.token)

    from gaudi_models.runtime.opening import open_backend
    from gaudi_models.runtime.segmentation.model import Segmenter, segmenting

    segmenter, prompts = Segmenter(checkpoint, open_backend(segmenting(options), guest=True)), [*args.prompt, *pictures]
    for count, label in ((args.warmup, "Warming up"), (args.n_iterations, "Segmenting")):
        started = time.perf_counter()
        for _ in trange(count, desc=label, leave=False):
            [logits] = segmenter.logits([image], prompts)
    rate, backend = args.n_iterations / (time.perf_counter() - started), segmenter.backend
    masks = [mask_of(each, image.size, args.threshold) for each in logits]
    *mask_paths, overlay_path = _outputs(args)
    for index, (name, mask, path) in enumerate(zip(_names(args), masks, mask_paths, strict=True)):
        write_png(path, mask)
        share = mask.histogram()[255] / (mask.width * mask.height)
        print(
            printable(f"{name!r}: {share:.1%} of the picture, {COLOURS[index % len(COLOURS)]} in the overlay; {path}")
        )
    write_png(overlay_path, overlay(image, masks))
    print(printable(f"Overlay: {overlay_path}"))
    print(f"Throughput (including preprocessing) = {rate:.2f} images/second, {rate * len(prompts):.2f} masks/second")
    print(f"Device = {backend.describe()}, {options.dtype}, {backend.graph_count} graphs")
    if backend.emulated:
        print(EMULATED_TIMINGS)
