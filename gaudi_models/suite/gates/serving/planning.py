"""The waves of any workload, for one server. No reference is needed to make them."""

from collections.abc import Callable
from dataclasses import replace

from gaudi_models.base.request import Request
from gaudi_models.base.traffic import Call, Wave
from gaudi_models.engines.protocol import Feature, GeneratedRow, Profile, Server
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.cases.generated import Passages, generated_requests, seeded_texts
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.cases.traffic import Traffic
from gaudi_models.suite.cases.workloads import GENERATED, LONG_WORKLOADS, TRAFFIC, WARM_UP, WORKLOADS
from gaudi_models.suite.gates.outputs.expected import enough_draws
from gaudi_models.suite.reference.outputs import chat_prompts, planned_prompts

_AT_ONCE = 8  # of the user's own requests


def planned(
    scenario: Scenario, checkpoint: Checkpoint, profile: Profile, server: Server, ask: Callable[[Call], GeneratedRow]
) -> tuple[list[Wave], list[str]]:
    """Returns the waves, and the reasons for what this server is not sent."""
    workload, tokenizer = scenario.workload, load_tokenizer(checkpoint)
    if workload.traffic:
        return list(workload.traffic), []
    if workload.requests:
        return [replace(_wave_of(each, profile), at_once=_AT_ONCE) for each in workload.requests], []
    passages = Passages.of(checkpoint, tokenizer, scenario.spec.tier == "tiny")
    traffic = Traffic(profile, server, checkpoint, tokenizer, ask, passages)
    if workload.name in (*TRAFFIC, WARM_UP):
        return traffic.of(workload.name), list(dict.fromkeys(traffic.left_out))
    # Seeds have cases of their own.
    return [
        _wave_of(each, profile).with_each(is_seeded=False) for each in _requests(scenario, traffic)
    ], traffic.left_out


def _requests(scenario: Scenario, traffic: Traffic) -> list[Request]:
    name, tokenizer, context = scenario.workload.name, traffic.tokenizer, traffic.context
    if name in GENERATED:
        texts = seeded_texts(traffic.checkpoint, tokenizer, GENERATED[name], context, scenario.spec.tier == "tiny")
        return generated_requests(scenario, traffic.checkpoint, texts, 0)
    plans = [plan.within(context) for plan in (WORKLOADS | LONG_WORKLOADS)[name]]
    if name != "chat":
        return [
            Request(planned_prompts(tokenizer, plan, index), plan.max_new_tokens) for index, plan in enumerate(plans)
        ]
    chats = Request(chat_prompts(tokenizer, context), plans[0].max_new_tokens)
    tops = [top for prompt in chats.prompts for top in traffic.ask(Call(prompt, chats.max_new_tokens)).top_logprobs]
    return enough_draws(chats, tops, traffic.has(Feature.MIN_P))


def _wave_of(request: Request, profile: Profile) -> Wave:
    """Servers differ in whether top_p comes before the temperature or after, so the rows take turns with the two."""
    wave = Wave.of(request if profile.has(Feature.STOP_TOKENS) else replace(request, stop_token_ids=()))
    if profile.is_vllm or not (sampling := request.sampling) or 1 in (sampling.temperature, sampling.top_p):
        return wave
    halves = ({"top_p": 1.0}, {"temperature": 1.0, "top_k": None})
    return Wave(
        [
            replace(call, sampling=replace(call.sampling or sampling, **halves[row % 2]))
            for row, call in enumerate(wave.calls)
        ]
    )
