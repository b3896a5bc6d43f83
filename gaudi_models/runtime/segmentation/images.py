"""Reading pictures as people save them, and drawing masks."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from gaudi_models.base.files import write_atomically
from gaudi_models.errors import GaudiModelsError, first_line

# Okabe and Ito's, which most colour-blind people can tell apart.
COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#0072B2", "#D55E00", "#CC79A7")
_OPACITY = 140  # of 255


def read_image(path: Path) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip
                image = Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except UnidentifiedImageError as error:
        raise GaudiModelsError(f"{path} is no picture in a format that Pillow reads") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise GaudiModelsError(f"{path}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def mask_of(logits: Tensor, size: tuple[int, int], threshold: float) -> Image.Image:
    """White where the probability passes the threshold. `size` is the picture's width and height."""
    probabilities = F.interpolate(logits[None, None], size[::-1], mode="bilinear")[0, 0].sigmoid()
    return Image.fromarray((probabilities > threshold).byte().mul(255).numpy())


def overlay(image: Image.Image, masks: Sequence[Image.Image]) -> Image.Image:
    drawn = image.copy()
    for index, mask in enumerate(masks):
        drawn.paste(COLOURS[index % len(COLOURS)], None, mask.point(lambda value: _OPACITY if value else 0))
    return drawn


def write_png(path: Path, image: Image.Image) -> None:
    image.save(encoded := io.BytesIO(), "PNG")
    write_atomically(path, encoded.getvalue())
