"""Loading CLIPSeg, and running it on static shapes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from gaudi_models.base.options import RunOptions
from gaudi_models.errors import CheckpointError, OptionError, first_line
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.settings import Settings
from gaudi_models.inputs.transformers_compat import dtype_argument, is_version_4
from gaudi_models.runtime.backends.base import Backend, StepFunction

Prompt = str | Image  # what to look for: its name, or a picture of it


def load_clipseg(folder: Checkpoint, dtype: torch.dtype) -> tuple[Any, Any]:
    """transformers' model, on the host, and its processor."""
    import transformers

    Settings(folder.settings, str(folder.folder / "config.json")).choice("model_type", ["clipseg"])
    if not folder.tensor_files:
        raise CheckpointError(f"{folder.folder} holds no weights")
    transformers.utils.logging.disable_progress_bar()
    try:
        config = transformers.CLIPSegConfig.from_dict(folder.settings)
        model, report = transformers.CLIPSegForImageSegmentation.from_pretrained(
            folder.plain_folder, config=config, use_safetensors=True, output_loading_info=True, **dtype_argument(dtype)
        )
        processor = transformers.CLIPSegProcessor.from_pretrained(folder.plain_folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise all kinds
        raise CheckpointError(f"{folder.folder}: cannot load CLIPSeg ({first_line(error)})") from error
    if missing := sorted(report["missing_keys"]):  # it would be filled with random numbers
        raise CheckpointError(f"{folder.folder}: the weight {missing[0]} is missing")
    return model.eval().requires_grad_(False), processor


def segmenting(options: RunOptions) -> RunOptions:
    """A CPU's graphs have kernels for a decoder alone, so there the fast path of CLIPSeg is to compile it."""
    return replace(options, compile=True) if options.device == "cpu" and options.graphs else options


class Segmenter:
    def __init__(self, folder: Checkpoint, backend: Backend) -> None:
        self.backend = backend
        model, self.processor = load_clipseg(folder, backend.dtype)
        self.model = model.to(backend.device)
        self._no_causal_mask = {"causal_attention_mask": None} if is_version_4() else {}  # a compiled part cannot ask
        self._graphs: dict[Hashable, StepFunction] = {}

    @torch.no_grad()
    def logits(self, images: Sequence[Image], prompts: Sequence[Prompt]) -> Tensor:
        """fp32 [images, prompts, H, W] on the host, at the model's own size. Each image is encoded once."""
        activations = self._run(self._see, self._pixels(images))
        [logits] = self._run(self._segment, self.conditions(prompts), *activations)
        return logits.cpu().float()

    @torch.no_grad()
    def conditions(self, prompts: Sequence[Prompt]) -> Tensor:
        """[prompts, projection]."""
        texts, pictures = [p for p in prompts if isinstance(p, str)], [p for p in prompts if not isinstance(p, str)]
        read = iter(self._run(self._read, *self._tokens(texts))[0] if texts else ())
        seen = iter(self._run(self._summarize, self._pixels(pictures))[0] if pictures else ())
        return torch.stack([next(read if isinstance(prompt, str) else seen) for prompt in prompts])

    def _pixels(self, images: Sequence[Image]) -> Tensor:
        pixels = self.processor.image_processor(list(images), return_tensors="pt")["pixel_values"]
        return pixels.to(self.backend.dtype).to(self.backend.device)

    def _tokens(self, texts: list[str]) -> list[Tensor]:
        """Always as wide as the model takes, and padded on the right, where causal attention does not look."""
        width = self.model.config.text_config.max_position_embeddings
        rows = self.processor.tokenizer(texts, verbose=False)["input_ids"]
        if (longest := max(map(len, rows))) > width:
            raise OptionError(f"a prompt has {longest} tokens, and this model takes {width}")
        return [self.backend.upload([row + row[-1:] * (width - len(row)) for row in rows], torch.int64)]

    def _read(self, tokens: Tensor) -> tuple[Tensor]:
        clip = self.model.clip
        return (clip.text_projection(clip.text_model(input_ids=tokens).pooler_output),)

    def _summarize(self, pixels: Tensor) -> tuple[Tensor]:
        clip = self.model.clip
        return (clip.visual_projection(clip.vision_model(pixel_values=pixels).pooler_output),)

    def _see(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """The output of each layer that the decoder reads. Later layers are not run."""
        vision, wanted = self.model.clip.vision_model, self.model.extract_layers
        states = [vision.pre_layrnorm(vision.embeddings(pixels, interpolate_pos_encoding=True))]
        for layer in vision.encoder.layers[: max(wanted) + 1]:
            out = layer(states[-1], None, **self._no_causal_mask)
            states.append(out[0] if isinstance(out, tuple) else out)
        return tuple(states[index + 1] for index in wanted)

    def _segment(self, conditions: Tensor, *activations: Tensor) -> tuple[Tensor]:
        images, prompts = len(activations[0]), len(conditions)
        pairs = [each.repeat_interleave(prompts, 0) for each in activations]
        logits = self.model.decoder(pairs, conditions.repeat(images, 1)).logits
        return (logits.view(images, prompts, *logits.shape[-2:]),)

    def _run(self, part: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        backend = self.backend
        if backend.records_graphs:
            if (key := (part.__name__, *(each.shape for each in inputs))) not in self._graphs:
                self._graphs[key] = backend.record(part, inputs)
            return tuple(each.clone() for each in self._graphs[key](*inputs))
        outputs = (
            backend.compiler.run(getattr(Segmenter, part.__name__), self, *inputs)
            if backend.compiler
            else part(*inputs)
        )
        backend.flush()
        return outputs
