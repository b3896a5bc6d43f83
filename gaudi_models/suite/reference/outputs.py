"""Recording an outputs baseline."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.generation.text import load_tokenizer, pad_token_id
from gaudi_models.suite.baseline import TOP_TOKENS, Noise, OutputBaseline, ReferenceRequest, ReferenceRow
from gaudi_models.suite.distance import Distances, distances
from gaudi_models.suite.reference.model import fits_in_memory, load_reference, origin
from gaudi_models.suite.reference.passes import greedy_tokens, score
from gaudi_models.suite.reference.routing import Routing
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.workloads import CONVERSATIONS, WORKLOADS, RequestPlan, prompt_text

_EXACT = (torch.float32, "sdpa")
# How transformers is run to learn what each precision costs.
PRECISIONS = {
    "float32": (torch.float32, "eager"),
    "bfloat16": (torch.bfloat16, "sdpa"),
    "bfloat16_scores": (torch.bfloat16, "eager"),  # for runs that ask for rounded scores
}
_SHIFTS = {"float32": (1, 7)} | dict.fromkeys(("bfloat16", "bfloat16_scores"), (0, 1, 7, 20))
_FLIPPED_COPIES = 6


@dataclass
class _Row:
    """A reference row in the making."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    top_ids: Tensor = field(init=False)  # [steps, TOP_TOKENS]
    top_logprobs: Tensor = field(init=False)
    routing: Routing = field(default_factory=Routing)
    rounding: dict[str, Distances] = field(default_factory=dict)  # by precision: [shifts, steps]
    flips: dict[str, list[float]] = field(default_factory=dict)

    def score_exactly(self, model: Any) -> None:
        with self.routing.recorded(model):
            self.top_logprobs, self.top_ids = score(model, self.prompt, self.tokens)[0].topk(TOP_TOKENS)

    def measure_rounding(self, model: Any, precision: str) -> None:
        with self.routing.held(model, len(_SHIFTS[precision]), precision):
            self.rounding[precision] = self._distances(model, _SHIFTS[precision], precision)

    def measure_flips(self, model: Any) -> None:
        for precision in PRECISIONS:
            with self.routing.flipped(model, _FLIPPED_COPIES, precision):
                costs = self._distances(model, [0] * _FLIPPED_COPIES, precision).max(0)
            # Costs within ordinary rounding are left out, so that only the steps at stake are excused.
            floor = self.rounding[precision].mean()
            self.flips[precision] = [_brief(cost) if cost > floor else 0.0 for cost in costs]

    def finish(self, tokenizer: Any, stop_token_ids: tuple[int, ...]) -> ReferenceRow:
        noise = {
            precision: Noise(_brief(found.mean()), _brief(found.max()), self.flips.get(precision, []))
            for precision, found in self.rounding.items()
        }
        top = [
            {token: round(logprob, 5) for token, logprob in zip(ids, logprobs, strict=True)}
            for ids, logprobs in zip(self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True)
        ]
        reason = "stop" if self.tokens[-1] in stop_token_ids else "length"
        return ReferenceRow(self.prompt, self.tokens, tokenizer.decode(self.tokens), reason, noise, top)

    def _distances(self, model: Any, shifts: Any, precision: str) -> Distances:
        logprobs = score(model, self.prompt, self.tokens, shifts)
        return distances(self.top_logprobs, logprobs.gather(2, self.top_ids.expand(len(shifts), -1, -1)), precision)


@dataclass
class _Batch:
    workload: str
    plan: RequestPlan
    rows: list[_Row]

    def choose_tokens(self, model: Any) -> tuple[int, ...]:
        """Fills in the rows' tokens, and picks stop tokens from them so that any checkpoint's rows end apart."""
        texts = greedy_tokens(model, [row.prompt for row in self.rows], self.plan.max_new_tokens)
        stops: list[int] = []
        for index, step in enumerate(self.plan.stop_near):
            text, spared = texts[index], set().union(*texts[index + 1 :])
            usable = [token for token in dict.fromkeys(text) if token not in spared]
            # A row that loops has no new token late, and then stops earlier.
            stops += [token for token in usable if text.index(token) >= step][:1] or usable[-1:]
        for row, text in zip(self.rows, texts, strict=True):
            row.tokens = text[: next((step + 1 for step, token in enumerate(text) if token in stops), len(text))]
        return tuple(stops)


def record_outputs(
    subject: Subject, checkpoint: Checkpoint, workloads: Iterable[str], by_layer: bool | None = None
) -> OutputBaseline:
    """`by_layer` holds one layer in memory at a time; left out, it is used when the model does not fit."""
    by_layer = not fits_in_memory(checkpoint) if by_layer is None else by_layer
    tokenizer = load_tokenizer(checkpoint)
    names = [name for name in workloads if name != "chat" or tokenizer.chat_template]
    batches = [
        _Batch(name, plan, [_Row(prompt) for prompt in _prompts(tokenizer, name, plan)])
        for name in names
        for plan in WORKLOADS[name]
    ]
    rows = [row for batch in batches for row in batch.rows]
    label = f"Reference for {subject.name}" + (", layer by layer" if by_layer else "")

    def sweep(what: str, work: Callable[[Any, Any], Any], items: list[Any], how: tuple[Any, str] = _EXACT) -> list[Any]:
        """One model in memory at a time."""
        gc.collect()
        model = load_reference(checkpoint, *how, by_layer)
        return [work(item, model) for item in tqdm(items, f"{label}: {what}", leave=False)]

    stops = sweep("generating", _Batch.choose_tokens, batches)
    sweep("scoring", _Row.score_exactly, rows)
    for precision, how in PRECISIONS.items():
        sweep(f"noise in {precision}", partial(_Row.measure_rounding, precision=precision), rows, how)
    if rows[0].routing.has_experts:
        sweep("near ties", _Row.measure_flips, rows)

    recorded: dict[str, list[ReferenceRequest]] = {name: [] for name in names}
    for batch, stop_ids in zip(batches, stops, strict=True):
        plan = batch.plan
        recorded[batch.workload].append(
            ReferenceRequest(
                max_new_tokens=plan.max_new_tokens,
                pad_to=plan.pad_to,
                pad_token_id=stop_ids[0] if stop_ids else pad_token_id(tokenizer, checkpoint),  # pad equal to EOS
                stop_token_ids=stop_ids,
                conversations=[] if plan.lengths else list(CONVERSATIONS),
                rows=[row.finish(tokenizer, stop_ids) for row in batch.rows],
            )
        )
    method = "transformers in float32 on the CPU: greedy tokens, scored with no cache and no padding"
    return OutputBaseline(origin(subject, checkpoint, method), recorded)


def _prompts(tokenizer: Any, workload: str, plan: RequestPlan) -> list[list[int]]:
    if not plan.lengths:
        return [
            list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])
            for messages in CONVERSATIONS
        ]
    first = 3 * WORKLOADS[workload].index(plan)
    return [tokenizer.encode(prompt_text(index))[:length] for index, length in enumerate(plan.lengths, first)]


def _brief(value: float) -> float:
    return float(f"{value:.3g}")
