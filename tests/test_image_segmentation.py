"""CLIPSeg: its cases, which the plugin supplies, and then its parts and its command."""

import functools
import itertools
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image

from gaudi_models.base.options import RunOptions
from gaudi_models.engines.native.segmentation import Scene
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.runtime.backends import create_backend
from gaudi_models.runtime.segmentation.images import read_image
from gaudi_models.runtime.segmentation.model import Segmenter, load_clipseg
from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.gates.segmentation import scene_from
from gaudi_models.suite.reference.clipseg import reference_logits
from gaudi_models.suite.results import Status
from gaudi_models.suite.samples.specs import SEGMENTERS
from tests.faults import wrapping

IMAGES, TEXTS = Scene().images(), ["a cat", "two remote controls"]
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


def test_logits_and_masks(suite, segmentation_case, expect_pass):
    expect_pass(suite.check_segmentation(segmentation_case))


def test_throughput(suite, segmentation_throughput_case, expect_pass):
    expect_pass(suite.check_throughput(segmentation_throughput_case))


@pytest.fixture(scope="module")
def folder():
    return SEGMENTERS["tiny"].files()


@pytest.fixture(scope="module")
def segmenter(folder):
    return Segmenter(folder, create_backend(RunOptions()))


@pytest.fixture(scope="module")
def theirs(folder):
    """transformers' model, and its processor."""
    return load_clipseg(folder, torch.float32)


def test_the_text_part(segmenter, theirs):
    model, processor = theirs
    inputs = processor.tokenizer(TEXTS, padding=True, return_tensors="pt")
    found = segmenter.conditions(TEXTS)
    assert found.shape == (len(TEXTS), model.config.projection_dim)
    assert_close(found, model.get_conditional_embeddings(len(TEXTS), inputs["input_ids"], inputs["attention_mask"]))


def test_the_vision_part(segmenter, theirs):
    model, processor = theirs
    pixels = processor.image_processor(IMAGES, return_tensors="pt")["pixel_values"]
    wanted = model.get_conditional_embeddings(len(IMAGES), conditional_pixel_values=pixels)
    assert_close(segmenter.conditions(IMAGES), wanted)


def test_a_batch_of_pictures_and_mixed_prompts_gives_each_pairs_own_logits(segmenter):
    prompts = [TEXTS[0], IMAGES[1], TEXTS[1]]
    found = segmenter.logits(IMAGES, prompts)
    assert found.shape == (2, 3, 96, 96)
    for (row, image), (column, prompt) in itertools.product(enumerate(IMAGES), enumerate(prompts)):
        assert_close(found[row, column], segmenter.logits([image], [prompt])[0, 0])


def test_the_seeded_masks_are_neither_empty_nor_full_nor_alike(segmenter):
    masks = segmenter.logits(IMAGES, Scene().prompts()).flatten(0, 1).flatten(1) > 0
    assert 0.05 < masks.float().mean(1).min() < masks.float().mean(1).max() < 0.95
    assert len(masks.unique(dim=0)) == len(masks)


def test_save_and_load(segmenter, tmp_path):
    segmenter.model.save_pretrained(tmp_path)
    segmenter.processor.save_pretrained(tmp_path)
    again = Segmenter(Checkpoint(tmp_path), segmenter.backend)
    assert torch.equal(again.logits(IMAGES, TEXTS), segmenter.logits(IMAGES, TEXTS))


def prompts_of_the_first_picture_only():
    def _segment(original, self, conditions, *activations):
        return original(self, conditions, *(each[:1].expand_as(each) for each in activations))

    return wrapping(Segmenter, "_segment", _segment)


def text_read_from_its_padding():
    return wrapping(Segmenter, "_tokens", lambda original, *args: [original(*args)[0].roll(1, 1)])


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("prompts_of_the_first_picture_only", "picture 2, prompt 1"),
        ("text_read_from_its_padding", "picture 1, prompt 1"),
    ],
)
def test_the_gate_goes_red(suite, fault, place):
    outcome = suite.with_fault(f"{__name__}:{fault}").check_segmentation(Case(SEGMENTERS["tiny"]))
    assert outcome.status is Status.REGRESSION
    assert outcome.summary.startswith(f"{place}: the logits' error")
    assert "the mask's IoU" in outcome.summary + outcome.details


@pytest.fixture
def segment(command, folder, tmp_path):
    usual = ["--model", folder.folder, "--device", "cpu", "--warmup", 0, "--n_iterations", 1]
    return lambda *words: command("segment", *usual, "--output_dir", tmp_path / "out", *words)


def test_the_command_writes_masks_and_an_overlay(segment, folder, pytestconfig, tmp_path):
    image = scene_from(pytestconfig.option.eval_data).images()[0]
    image.save(path := tmp_path / "my cats.png")
    status, printed = segment(
        "--image", path, "--prompt", "a cat", "../a/b", "--prompt_image", path, "--dtype", "float32"
    )
    assert status == 0
    assert re.search(r"Throughput.* = [\d.]+ images/second", printed)
    *masks, drawn = (Image.open(each) for each in sorted((tmp_path / "out").iterdir()))
    [wanted] = reference_logits(folder.folder, torch.float32, [image], ["a cat", "../a/b", image])
    for mask, logits in zip(masks, wanted, strict=True):
        inside = F.interpolate(logits[None, None], image.size[::-1], mode="bilinear")[0, 0] > 0
        assert ((numpy.asarray(mask) > 0) != inside.numpy()).mean() < 1e-3
    covered = numpy.any([numpy.asarray(mask) for mask in masks], 0)
    assert numpy.array_equal((numpy.asarray(drawn) != numpy.asarray(image)).any(-1), covered)


def test_a_picture_is_read_upright_and_on_white(tmp_path):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    IMAGES[0].transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=turned)
    assert read_image(tmp_path / "phone.png").tobytes() == IMAGES[0].tobytes()
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "needs a --prompt"),
        (["--prompt", "cat " * 40], "a prompt has 122 tokens, and this model takes 77"),
        (["--prompt", "a", "--image", __file__], "is no picture"),
        (["--prompt", "a", "--image", "nowhere.png"], "nowhere.png: No such file"),
        (["--prompt", "a", "--threshold", "1"], "between 0 and 1"),
    ],
)
def test_bad_input_is_named(segment, tmp_path, words, reason):
    IMAGES[0].save(tmp_path / "a.png")
    status, printed = segment("--image", tmp_path / "a.png", *words)
    assert (status, reason in printed) == (2, True), printed
