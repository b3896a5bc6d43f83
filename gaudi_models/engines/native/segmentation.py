"""What a rank does for a CLIPSeg case, and the pictures and prompts that it does it on."""

import functools
import time
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw
from safetensors.torch import save_file

from gaudi_models.engines.measures import Timed, Timing
from gaudi_models.engines.workers.jobs import Setup, loaded
from gaudi_models.engines.workers.timing import repeated
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.opening import open_backend
from gaudi_models.runtime.segmentation.images import COLOURS, read_image
from gaudi_models.runtime.segmentation.model import Prompt, Segmenter, segmenting

_TEXTS = ("a cat", "the remote control on a pink blanket", "a circle")


@dataclass(frozen=True)
class Scene:
    photograph: str = ""  # a file; without one, all pictures are drawn

    def images(self) -> list[Image.Image]:
        return [read_image(Path(self.photograph)) if self.photograph else _drawn(0), _drawn(1)]

    def prompts(self) -> list[Prompt]:
        return [*_TEXTS, _drawn(2)]


def _drawn(turn: int) -> Image.Image:
    colours = COLOURS[turn:] + COLOURS[:turn]
    image = Image.new("RGB", (240 + 40 * turn, 180), colours[0])
    pen = ImageDraw.Draw(image)
    pen.ellipse((20 + 50 * turn, 20, 120 + 50 * turn, 120), colours[4])
    pen.rectangle((130, 90 - 30 * turn, 220, 170), colours[3])
    return image


@functools.lru_cache(maxsize=1)
def _segmenter(setup: Setup) -> Segmenter:
    loaded.drop()
    return Segmenter(Checkpoint(Path(setup.folder)), open_backend(segmenting(setup.options), guest=True))


def segment(setup: Setup, scene: Scene, path: str) -> tuple[str, int]:
    """Writes the logits to the named file. Returns the device, and the graphs that a warmed-up run still made."""
    _segmenter.cache_clear()
    segmenter, images, prompts = _segmenter(setup), scene.images(), scene.prompts()
    backend = segmenter.backend
    segmenter.logits(images[::-1], prompts[::-1])  # other inputs, so that a graph that keeps its first shows
    before = backend.graph_count
    save_file({"logits": segmenter.logits(images, prompts).contiguous()}, path)
    return backend.describe(), backend.graph_count - before


def time_runs(setup: Setup, scene: Scene, count: int, probes: bool) -> Timed:
    """The two phases are one picture with one prompt, and each mask of the whole scene."""
    segmenter, images, prompts = _segmenter(setup), scene.images(), scene.prompts()

    def seconds_per_mask(images: list[Image.Image], prompts: list[Prompt]) -> float:
        started = time.perf_counter()
        segmenter.logits(images, prompts)
        return (time.perf_counter() - started) / (len(images) * len(prompts))

    def run() -> Timing:
        return Timing(seconds_per_mask(images[:1], prompts[:1]), seconds_per_mask(images, prompts))

    backend = segmenter.backend
    return Timed(backend.describe(), backend.software(), *repeated(run, count, probes, backend))
