"""How small a scaled MLP or attention the test of direction sees on real weights, in bf16, from 512 steps.

One recording is judged as `check --recorded` would. Its text then serves further trials, in which transformers reads
it with another fault, so that the reference's directions are taken once.
"""

import contextlib
import random
from collections import Counter, defaultdict
from unittest.mock import patch

import torch
from tqdm import tqdm

from gaudi_models.engines.recording import RecordedRow
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.gates.outputs.findings import Findings
from gaudi_models.suite.gates.outputs.leaning import Leaning, listed_errors
from gaudi_models.suite.gates.outputs.replay import judge_recording
from gaudi_models.suite.reference.products import SplitProducts
from gaudi_models.suite.samples.specs import SMALL
from tests.architectures.judging import opened

ROWS, PROMPT_TOKENS, STEPS = 8, 24, 64
FAULTS = {"MLP": ("mlp", 0.03), "attention": ("self_attn", 0.05)}
TRIALS, WANTED = 20, 0.9


def score_sensitivity(suite, passages, seed):
    checkpoint, chooser = suite.references.checkpoint(SMALL["llama"]), random.Random(seed)
    model, tokenizer = opened(checkpoint.folder, "bfloat16"), load_tokenizer(checkpoint)
    prompts = [tokenizer.encode(text)[:PROMPT_TOKENS] for text in chooser.sample(passages, ROWS)]
    layers = range(checkpoint.num_layers)
    with scaled(model, "MLP", planted := chooser.choice(layers), 1):
        recording = _recording(model, prompts)
    with patch.object(Findings, "judge", autospec=True, side_effect=Findings.judge) as judged:
        outcome = judge_recording(checkpoint, recording)
    print(f"\nA recording with the MLP of layer {planted} 3% too large: {outcome.status.value}, {outcome.summary}")
    rows, counts = [call.args[2] for call in judged.call_args_list], defaultdict(Counter)
    for kind, layer in tqdm([(kind, layer) for kind in FAULTS for layer in chooser.sample(layers, TRIALS)], "Trials"):
        with scaled(model, kind, layer, chooser.choice([-1, 1])):
            lean, _ = _lean(model, rows, chooser.randrange(100))
        is_seen = lean.share_of_limit > 1
        counts[kind].update(seen=int(is_seen), named=int(is_seen and lean.name == f"{kind} of layer {layer}"))
        tqdm.write(f"{kind} of layer {layer}: {lean}")
    for kind, (_, share) in FAULTS.items():
        print(
            f"{kind} {share:.0%} off: seen {counts[kind]['seen']} and named {counts[kind]['named']} times in {TRIALS}"
        )
    healthy = {
        how: [_lean(model, rows, chooser.randrange(100), *more)[0].share_of_limit for _ in range(3)]
        for how, more in {"as it is": (), "products in eight parts": (8,), "errors doubled": (1, 2)}.items()
    }
    for how, shares in healthy.items():
        print(f"healthy, {how}: up to {max(shares):.0%} of the limit")
    is_quiet = max(map(max, healthy.values())) <= 1
    return is_quiet and all(each["named"] >= WANTED * TRIALS for each in counts.values())


@contextlib.contextmanager
def scaled(model, kind, layer, sign):
    """The weights of the part's last product are scaled, and rounded to bf16 again."""
    part, share = getattr(model.model.layers[layer], FAULTS[kind][0]), FAULTS[kind][1]
    last = part.down_proj if kind == "MLP" else part.o_proj
    with patch.object(last, "weight", torch.nn.Parameter((last.weight.float() * (1 + sign * share)).bfloat16())):
        yield


def _listed(logits):
    top = logits.float().log_softmax(-1).topk(20)
    return [dict(zip(*each, strict=True)) for each in zip(top.indices.tolist(), top.values.tolist(), strict=True)]


def _recording(model, prompts):
    text = torch.tensor(prompts)
    settings = {"max_new_tokens": STEPS, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    with SplitProducts(1):  # It is the same sum, and faster on a CPU without bf16.
        output = model.generate(input_ids=text, attention_mask=torch.ones_like(text), **settings)
    answers = zip(prompts, output.sequences[:, PROMPT_TOKENS:].tolist(), torch.stack(output.logits, 1), strict=True)
    return {
        line: RecordedRow(prompt, tokens, _listed(logits), "length", STEPS, "bfloat16", stop_token_ids=())
        for line, (prompt, tokens, logits) in enumerate(answers, 1)
    }


@torch.no_grad()
def _lean(model, rows, shift, parts=1, magnified=1):
    """Moving the positions makes the rounding fall anew."""
    text, leaning = torch.tensor([row.prompt_token_ids + row.token_ids[:-1] for row in rows]), Leaning()
    with SplitProducts(parts):
        logits = model(text, position_ids=torch.arange(text.shape[1])[None] + shift, logits_to_keep=STEPS).logits
    for row, steps in zip(rows, map(_listed, logits), strict=True):
        pairs = zip(row.top_logprobs, steps, strict=True)
        leaning.add(row, [magnified * listed_errors(top, own, min(own.values())) for top, own in pairs], "bfloat16")
    return leaning.judge(float("inf"))
