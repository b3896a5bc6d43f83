"""Recording an outputs baseline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gaudi_models.checkpoint import Checkpoint
from gaudi_models.generation.text import load_tokenizer, pad_token_id
from gaudi_models.quant.measurements import Measurements
from gaudi_models.request import ending_of
from gaudi_models.suite.baseline import STORED_PRECISIONS, OutputBaseline, ReferenceRequest, VariantBaseline
from gaudi_models.suite.reference.fp8 import Fp8Rounding, measure_activations
from gaudi_models.suite.reference.model import origin
from gaudi_models.suite.reference.passes import greedy_tokens
from gaudi_models.suite.reference.rows import Row, Sweeps, usual_shifts
from gaudi_models.suite.subjects import Subject
from gaudi_models.suite.workloads import CONVERSATIONS, LONG_WORKLOADS, WORKLOADS, RequestPlan, prompt_text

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
    subject: Subject, checkpoint: Checkpoint, workloads: Iterable[str], by_layer: bool | None = None
) -> OutputBaseline:
    sweeps = Sweeps(checkpoint, f"Reference for {subject.name}", by_layer)
    recorded = record_requests(checkpoint, {name: WORKLOADS[name] for name in workloads}, sweeps)
    method = "transformers in float32 on the CPU: greedy tokens, scored with no cache and no padding"
    return OutputBaseline(origin(subject, checkpoint, method), recorded)


def record_variant(
    subject: Subject, checkpoint: Checkpoint, workload: str, precision: str, fp8: Fp8Rounding | None, adapter: str = ""
) -> VariantBaseline:
    sweeps = Sweeps(checkpoint, f"Reference for {subject.name}, {workload}", fp8=fp8, adapter=adapter)
    recorded = record_requests(checkpoint, {workload: (WORKLOADS | LONG_WORKLOADS)[workload]}, sweeps, [precision])
    how = ", rounding to FP8" * bool(fp8) + ", with an adapter through PEFT" * bool(adapter)
    method = f"transformers in float32 on the CPU{how}: greedy tokens, with no padding"
    return VariantBaseline(origin(subject, checkpoint, method), recorded.get(workload, []), fp8.scales if fp8 else {})


def record_measurements(subject: Subject, checkpoint: Checkpoint) -> Measurements:
    tokenizer = load_tokenizer(checkpoint)
    texts = [tokenizer.encode(prompt_text(index))[:_CALIBRATION_TOKENS] for index in range(_CALIBRATION_TEXTS)]
    [maxabs] = Sweeps(checkpoint, f"Reference for {subject.name}").run("measuring", measure_activations, [texts])
    return Measurements(subject.provenance, checkpoint.fingerprint(), maxabs)


def record_requests(
    checkpoint: Checkpoint,
    workloads: Mapping[str, Sequence[RequestPlan]],
    sweeps: Sweeps,
    precisions: Sequence[str] = STORED_PRECISIONS,
) -> dict[str, list[ReferenceRequest]]:
    tokenizer = load_tokenizer(checkpoint)
    batches = [
        _Batch(name, plan, [Row(prompt) for prompt in _prompts(tokenizer, plan, number)])
        for name, plans in workloads.items()
        for number, plan in enumerate(plans)
        if plan.lengths or tokenizer.chat_template
    ]
    stops = sweeps.run("generating", _Batch.choose_tokens, batches)
    sweeps.measure([row for batch in batches for row in batch.rows], {each: usual_shifts(each) for each in precisions})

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
