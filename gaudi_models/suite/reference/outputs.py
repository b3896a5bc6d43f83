"""Recording an outputs baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gaudi_models.base.request import ending_of
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.measurements import Measurements
from gaudi_models.inputs.text import load_tokenizer, pad_token_id
from gaudi_models.suite.cases.workloads import CONVERSATIONS, LONG_WORKLOADS, WORKLOADS, RequestPlan, prompt_text
from gaudi_models.suite.reference.fp8 import Fp8Rounding, measure_activations
from gaudi_models.suite.reference.model import origin
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import ReferenceModel, Row, usual_shifts
from gaudi_models.suite.samples.specs import ModelSpec
from gaudi_models.suite.store.formats import (
    STORED_PRECISIONS,
    OutputBaseline,
    ReferenceRequest,
    VariantBaseline,
)

_CALIBRATION_TEXTS, _CALIBRATION_TOKENS = 4, 128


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
    spec: ModelSpec, checkpoint: Checkpoint, workloads: Iterable[str], by_layer: bool | None = None
) -> OutputBaseline:
    reference_model = ReferenceModel(checkpoint, f"Reference for {spec.name}", by_layer)
    recorded = record_requests(checkpoint, {name: WORKLOADS[name] for name in workloads}, reference_model)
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
    recorded = record_requests(
        checkpoint, {workload: (WORKLOADS | LONG_WORKLOADS)[workload]}, reference_model, [precision]
    )
    how = ", rounding to FP8" * bool(fp8) + ", with an adapter through PEFT" * bool(adapter)
    method = f"transformers in float32 on the CPU{how}: greedy tokens, with no padding"
    return VariantBaseline(origin(spec, checkpoint, method), recorded.get(workload, []), fp8.scales if fp8 else {})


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
) -> dict[str, list[ReferenceRequest]]:
    tokenizer = load_tokenizer(checkpoint)
    batches = [
        _Batch(name, plan, [Row(prompt) for prompt in _prompts(tokenizer, plan, number)])
        for name, plans in workloads.items()
        for number, plan in enumerate(plans)
        if plan.lengths or tokenizer.chat_template
    ]
    stops = reference_model.run("generating", _Batch.choose_tokens, batches)
    reference_model.measure(
        [row for batch in batches for row in batch.rows], {each: usual_shifts(each) for each in precisions}
    )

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


def rendered(tokenizer: Any, conversations: Iterable[list[dict[str, str]]]) -> list[list[int]]:
    return [
        list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"])
        for messages in conversations
    ]


def _prompts(tokenizer: Any, plan: RequestPlan, number: int) -> list[list[int]]:
    if not plan.lengths:
        return rendered(tokenizer, CONVERSATIONS)
    texts = plan.texts or [prompt_text(3 * number + row, length) for row, length in enumerate(plan.lengths)]
    return [tokenizer.encode(text, verbose=False)[:length] for text, length in zip(texts, plan.lengths, strict=True)]


Workloads = Mapping[str, Sequence[ReferenceRequest]]


def prompts_hold(workloads: Workloads, checkpoint: Checkpoint) -> bool:
    """Whether the chat template and the tokenizer still give the stored prompts."""
    if not (chats := [request for requests in workloads.values() for request in requests if request.conversations]):
        return True
    tokenizer = load_tokenizer(checkpoint)
    return bool(tokenizer.chat_template) and all(
        rendered(tokenizer, request.conversations) == [row.prompt_token_ids for row in request.rows]
        for request in chats
    )
