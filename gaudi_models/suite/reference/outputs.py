"""Recording an outputs baseline."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gaudi_models.base.request import ending_of
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.inputs.text import load_tokenizer, pad_token_id, positions_of, steady_templates
from gaudi_models.suite.cases.generated import seeded_texts
from gaudi_models.suite.cases.workloads import (
    CONVERSATIONS,
    GENERATED,
    LONG_WORKLOADS,
    WORKLOADS,
    Reach,
    RequestPlan,
    prompt_text,
)
from gaudi_models.suite.reference import blamed_on_the_reference
from gaudi_models.suite.reference.exact import measure_rows
from gaudi_models.suite.reference.fp8 import Fp8Rounding, measure_activations
from gaudi_models.suite.reference.model import origin
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import DIRECTIONS_BUDGET, ReferenceModel, Row, usual_shifts
from gaudi_models.suite.results import NotRun
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import (
    STORED_PRECISIONS,
    OutputBaseline,
    ReferenceRequest,
    VariantBaseline,
)

_CALIBRATION_TEXTS, _CALIBRATION_TOKENS = 4, 128
_ANOTHER_MOMENT = datetime(2031, 11, 9, 23, 59, 58)


@dataclass
class _Batch:
    workload: str
    plan: RequestPlan
    rows: list[Row]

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
            row.tokens, _ = ending_of(text, stops)
        return tuple(stops)


def record_outputs(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    workloads: Iterable[str],
    by_layer: bool | None = None,
    is_kept: bool = False,
) -> OutputBaseline:
    """A baseline that `is_kept` serves many nights, so it gets a direction for each layer at any cost."""
    budget = math.inf if is_kept else DIRECTIONS_BUDGET
    reference_model = ReferenceModel(checkpoint, f"Reference for {spec.name}", by_layer, budget=budget)
    plans = {name: WORKLOADS[name] for name in workloads}
    recorded = record_requests(checkpoint, plans, reference_model, positions=_positions(spec, checkpoint))
    method = "transformers in float32 on the CPU: greedy tokens, scored with no cache and no padding"
    return OutputBaseline(origin(spec, checkpoint, method), recorded)


def record_variant(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    workload: str,
    precision: str,
    fp8: Fp8Rounding | None,
    adapter: str = "",
) -> VariantBaseline:
    reference_model = ReferenceModel(checkpoint, f"Reference for {spec.name}, {workload}", fp8=fp8, adapter=adapter)
    how = (", rounding to FP8" if fp8 else "") + (", with an adapter through PEFT" if adapter else "")
    if workload in GENERATED:
        method = f"transformers in float32 on the CPU{how}: seeded texts, scored with no padding"
        texts = _scored_texts(spec, checkpoint, GENERATED[workload], reference_model, precision)
        return VariantBaseline(origin(spec, checkpoint, method), [texts], fp8.scales if fp8 else {})
    plans, positions = (WORKLOADS | LONG_WORKLOADS)[workload], _positions(spec, checkpoint)
    if workload in LONG_WORKLOADS and any(plan.within(positions) != plan for plan in plans):
        raise NotRun(f"its prompts are past this model's {positions:,} positions")
    recorded = record_requests(checkpoint, {workload: plans}, reference_model, [precision], positions)
    method = f"transformers in float32 on the CPU{how}: greedy tokens, with no padding"
    return VariantBaseline(origin(spec, checkpoint, method), recorded.get(workload, []), fp8.scales if fp8 else {})


def _scored_texts(
    spec: ModelSpec, checkpoint: Checkpoint, reach: Reach, reference_model: ReferenceModel, precision: str
) -> ReferenceRequest:
    """Each text is a row, whose prompt is its first token."""
    tokenizer = load_tokenizer(checkpoint)
    texts = seeded_texts(checkpoint, tokenizer, reach, _positions(spec, checkpoint), spec.tier == "tiny")
    rows = [Row(text[:1], text[1:]) for text in texts]
    reference_model.measure(rows, {precision: usual_shifts(precision)}, by_band=rows)
    finished = [row.finish("", "length") for row in rows]
    return ReferenceRequest(len(texts[0]) - 1, 0, pad_token_id(tokenizer, checkpoint), (), [], finished)


def record_rows(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    precision: str,
    fp8: Fp8Rounding | None,
    adapter: str,
    prompts: list[list[int]],
    steps: int,
) -> VariantBaseline:
    reference_model = ReferenceModel(checkpoint, "Reference", fp8=fp8, adapter=adapter)
    rows = measure_rows(reference_model, precision, prompts, steps, _positions(spec, checkpoint))
    method = f"transformers in float32 on the CPU: greedy tokens after given prompts, with the noise of {precision}"
    return VariantBaseline(origin(spec, checkpoint, method), [ReferenceRequest(steps, 0, 0, (), [], rows)], {})


def _positions(spec: ModelSpec, checkpoint: Checkpoint) -> int | None:
    """The suite takes some of its own checkpoints past their limit on purpose."""
    return positions_of(checkpoint) if spec.tier == "custom" else None


def record_measurements(spec: ModelSpec, checkpoint: Checkpoint) -> Measurements:
    tokenizer = load_tokenizer(checkpoint)
    texts = [tokenizer.encode(prompt_text(index))[:_CALIBRATION_TOKENS] for index in range(_CALIBRATION_TEXTS)]
    [maxabs] = ReferenceModel(checkpoint, f"Reference for {spec.name}").run("measuring", measure_activations, [texts])
    return Measurements(spec.provenance, checkpoint.fingerprint(), maxabs)


def record_requests(
    checkpoint: Checkpoint,
    workloads: Mapping[str, Sequence[RequestPlan]],
    reference_model: ReferenceModel,
    precisions: Sequence[str] = STORED_PRECISIONS,
    positions: int | None = None,
) -> dict[str, list[ReferenceRequest]]:
    tokenizer = load_tokenizer(checkpoint)
    batches = [
        _Batch(name, plan, [Row(prompt) for prompt in prompts])
        for name, plans in workloads.items()
        for number, plan in enumerate(each.within(positions) for each in plans)
        if (prompts := _prompts(tokenizer, plan, number, positions))
    ]
    if not batches:
        return {}
    stops = reference_model.run("generating", _Batch.choose_tokens, batches)
    rows, shifts = [row for batch in batches for row in batch.rows], {each: usual_shifts(each) for each in precisions}
    reference_model.measure(rows, shifts, [row for batch in batches if batch.workload != "mixed" for row in batch.rows])

    recorded: dict[str, list[ReferenceRequest]] = {}
    for batch, stop_ids in zip(batches, stops, strict=True):
        plan = batch.plan
        recorded.setdefault(batch.workload, []).append(
            ReferenceRequest(
                max_new_tokens=plan.max_new_tokens,
                pad_to=plan.pad_to,
                pad_token_id=stop_ids[0] if stop_ids else pad_token_id(tokenizer, checkpoint),  # pad equal to EOS
                stop_token_ids=stop_ids,
                conversations=[] if plan.lengths else list(CONVERSATIONS),
                rows=[
                    row.finish(tokenizer.decode(row.tokens), "stop" if row.tokens[-1] in stop_ids else "length")
                    for row in batch.rows
                ],
            )
        )
    return recorded


def rendered(tokenizer: Any, conversations: Iterable[list[dict[str, str]]], *moment: datetime) -> list[list[int]]:
    with blamed_on_the_reference(f"render the chat template of {tokenizer.name_or_path}"), steady_templates(*moment):
        return [
            list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])
            for messages in conversations
        ]


def chat_prompts(tokenizer: Any, positions: int | None) -> list[list[int]]:
    """Returns the prompts of the built-in chats, or raises with the reason why this checkpoint has none."""
    if not tokenizer.chat_template:
        raise NotRun("this checkpoint has no chat template")
    prompts, [plan] = rendered(tokenizer, CONVERSATIONS), WORKLOADS["chat"]
    if positions and max(map(len, prompts)) + plan.max_new_tokens > positions:
        raise NotRun(f"the chats are past this model's {positions:,} positions")
    return prompts


def _prompts(tokenizer: Any, plan: RequestPlan, number: int, positions: int | None) -> list[list[int]]:
    if not plan.lengths:
        with contextlib.suppress(GaudiModelsError):  # The chat cases name the cause, and the others still run.
            return chat_prompts(tokenizer, positions)
        return []
    return planned_prompts(tokenizer, plan, number)


def planned_prompts(tokenizer: Any, plan: RequestPlan, number: int) -> list[list[int]]:
    """`number` is the plan's place in its workload."""
    texts = plan.texts or [prompt_text(3 * number + row, length) for row, length in enumerate(plan.lengths)]
    return [tokenizer.encode(text, verbose=False)[:length] for text, length in zip(texts, plan.lengths, strict=True)]


Workloads = Mapping[str, Sequence[ReferenceRequest]]


def prompts_hold(workloads: Workloads, checkpoint: Checkpoint) -> bool:
    """Whether the chat template and the tokenizer still give the stored prompts.

    A template that prints the date or a draw has no one right text, so the stored one is as good as today's.
    """
    if not (chats := [request for requests in workloads.values() for request in requests if request.conversations]):
        return True
    tokenizer = load_tokenizer(checkpoint)

    def holds(request: ReferenceRequest) -> bool:
        now = rendered(tokenizer, request.conversations)
        stored = [row.prompt_token_ids for row in request.rows]
        return now == stored or now != rendered(tokenizer, request.conversations, _ANOTHER_MOMENT)

    return bool(tokenizer.chat_template) and all(map(holds, chats))
