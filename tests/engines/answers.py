"""A scripted server's answers, and the verdict on them."""

import codecs
import functools

from gaudi_models.base.options import RunOptions
from gaudi_models.engines.protocol import EngineChoice, Exchange, Profile, Server, Setup
from gaudi_models.engines.serving.connection import Connection
from gaudi_models.engines.serving.engine import ServerEngine
from gaudi_models.engines.serving.omitted import token_bytes_of
from gaudi_models.engines.serving.sending import Sender
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.cases.scenario import Scenario, Workload
from gaudi_models.suite.gates.outputs.findings import Findings
from gaudi_models.suite.gates.serving.gate import judge_case
from gaudi_models.suite.gates.serving.planning import planned
from gaudi_models.suite.samples.specs import TINY
from gaudi_models.suite.store.traffic import RecordedCase
from tests.helpers import REPORTS

SILENCE = object()


@functools.cache
def tokenizer():
    return load_tokenizer(TINY["llama"].checkpoint())


def as_vllm(row):
    steps = [{f"token_id:{token}": value for token, value in step.items()} for step in row.top_logprobs]
    logprobs = {"tokens": [f"token_id:{token}" for token in row.token_ids], "top_logprobs": steps}
    return {"choices": [{"finish_reason": row.finish_reason, "logprobs": logprobs}]}


def in_full(row, prompt):
    """vLLM's layout, with the fields that a server may leave out."""
    [choice] = as_vllm(row)["choices"]
    choice["text"] = tokenizer().decode(row.token_ids, skip_special_tokens=True)
    choice["logprobs"]["token_logprobs"] = list(map(dict.get, row.top_logprobs, row.token_ids))
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(row.token_ids)}}


def as_llama_cpp(row, spellings=None):
    """A token that ends inside a character gets no entry, and its bytes go to the next one's."""
    spellings, decoder = spellings or token_bytes_of(tokenizer()), codecs.getincrementaldecoder("utf-8")("replace")
    entries, unsent = [], b""
    for token, step in zip(row.token_ids, row.top_logprobs, strict=True):
        unsent += spellings[token]
        decoder.decode(spellings[token])
        if not decoder.getstate()[0]:
            top = [{"id": each, "logprob": value} for each, value in step.items()]
            text = unsent.decode(errors="replace")
            entries.append({"id": token, "token": text, "bytes": [*unsent], "top_logprobs": top})
            unsent = b""
    choice = {"finish_reason": row.finish_reason, "logprobs": {"content": entries}}
    return {"choices": [choice], "usage": {"completion_tokens": len(row.token_ids)}}


def client_of(url, model="m", timeout=120.0):
    choice = EngineChoice("openai", server=Server(url, model, timeout=timeout))
    folder = str(TINY["llama"].checkpoint().folder)
    return ServerEngine.open(Setup(folder, RunOptions(), engine=choice, reports=REPORTS.name))


def judge_server(url, request, dtype="float32"):
    """The outputs gate on one request to a server with no features, with the client in this process."""
    profile, checkpoint = Profile("m", "a server"), TINY["llama"].files()
    scenario = Scenario(TINY["llama"], RunOptions(), workload=Workload(requests=(request,)))
    waves, _ = planned(scenario, checkpoint, profile, Server(url), None)
    sender = Sender(Connection(Server(url)), profile, lambda: token_bytes_of(tokenizer()))
    case = RecordedCase("", dtype, exchange=Exchange(profile, waves, sender.send(waves)))
    return judge_case(case, Findings(checkpoint, wants_texts=False), None)
