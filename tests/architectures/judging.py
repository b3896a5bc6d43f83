"""Runs made by transformers' own cached `generate`, healthy or damaged, and the suite's verdict on them."""

import re

import torch
import transformers

from gaudi_models.engines.recording import RecordedRow
from gaudi_models.inputs.architecture import quietly
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.transformers_compat import loading_arguments
from gaudi_models.suite.gates.outputs.replay import judge_recording

PROMPTS = [[3 + (start + 7 * index) % 250 for index in range(length)] for start, length in ((0, 21), (90, 12))]
_MIXER = re.compile(r"attn|attention|mixer|mamba|temporal|conv|mlstm")


def opened(folder, dtype="float32"):
    """Opens the folder as a user would, with none of the suite's loading."""
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    with quietly():
        model = getattr(transformers, name).from_pretrained(folder, **loading_arguments(getattr(torch, dtype), None))
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


def recorded(model, prompts=PROMPTS, steps=8):
    rows = {}
    for line, prompt in enumerate(prompts, 1):
        text = torch.tensor([prompt])
        settings = {"max_new_tokens": steps, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        with quietly():
            output = model.generate(input_ids=text, attention_mask=torch.ones_like(text), **settings)
        tops = [step[0].float().log_softmax(-1).topk(20) for step in output.logits]
        listed = [dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in tops]
        tokens, dtype = output.sequences[0, len(prompt) :].tolist(), str(model.dtype).removeprefix("torch.")
        rows[line] = RecordedRow(prompt, tokens, listed, "length", steps, dtype, stop_token_ids=())
    return rows


@torch.no_grad()
def remove_a_mixer(model):
    """Zeroes the first attention layer that a text runs through, or what stands for it in a recurrent model."""
    called = []
    hooks = [
        module.register_forward_pre_hook(lambda module, _: called.append(module))
        for name, module in model.named_modules()
        if _MIXER.search(name.rstrip(".0123456789").rpartition(".")[2])
        and any(each.dim() > 1 for each in module.parameters())
    ]
    recorded(model, PROMPTS[:1], 1)
    for hook in hooks:
        hook.remove()
    for weight in called[0].parameters():
        if weight.dim() > 1:
            weight.zero_()
    return model


def runs(folder, dtype="float32", **asked):
    """Returns a healthy run and a damaged one."""
    model = opened(folder, dtype)
    return recorded(model, **asked), recorded(remove_a_mixer(model), **asked)


def judged(folder, recordings, trusts_code=False):
    checkpoint = Checkpoint(folder, trusts_code)
    return [judge_recording(checkpoint, rows) for rows in recordings]
