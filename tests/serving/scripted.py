"""A small server with vLLM's API on a transformers model. It has no batches and no cache, and counts as if it had."""

import contextlib
import inspect
import json
import random
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

from gaudi_models.inputs.transformers_compat import dtype_argument

BLOCK, CONTEXT = 16, 96
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"
PLAIN_FIELDS = {"model", "prompt", "max_tokens", "logprobs", "return_tokens_as_token_ids"} | {
    *("temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "repeat_penalty")
}


class Scripted:
    """A fault is a subclass, or one of these attributes."""

    version, context = "0.27.1", CONTEXT
    is_plain = False  # If so, it has only completions of token ids, and ignores the other fields.
    ignored = ()
    counts_preemptions = False

    def __init__(self, folder, **config):
        loading = dtype_argument(torch.float32) | config
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, **loading)
        self.tokenizer, self.bodies = transformers.AutoTokenizer.from_pretrained(folder), []
        self._blocks, self._counts, self._lock = set(), Counter(), threading.Lock()

    def context_of(self, prompt, body):
        """Returns what the model really reads."""
        return prompt

    def rendered(self, messages):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def shaped(self, logits, step):
        return logits

    def history(self, new):
        return new

    def seed_of(self, body):
        return body.get("seed")

    def text_of(self, tokens, body):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def page(self, path):
        model = {"id": "tiny", "max_model_len": self.context} | ({} if self.is_plain else {"owned_by": "vllm"})
        settings = f'block_size="{BLOCK}",num_gpu_blocks="10",cache_dtype="auto",enable_prefix_caching="True"'
        counts = [f"vllm:{name} {count}" for name, count in self._counts.items()]
        metrics = "\n".join([f"vllm:cache_config_info{{{settings}}} 1.0", *counts, ""])
        pages = {} if self.is_plain else {"/version": {"version": self.version}, "/metrics": metrics}
        return (pages | {"/v1/models": {"data": [model]}}).get(path)

    def answer(self, body):
        """Returns the answer whole, or the pieces of its stream."""
        self.bodies.append(body)
        body = {k: v for k, v in body.items() if k not in self.ignored and (k in PLAIN_FIELDS or not self.is_plain)}
        prompt = self.rendered(body["messages"]) if "messages" in body else body["prompt"]
        prompt = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        with self._lock, torch.no_grad():
            rows = [self._row(prompt, body) for _ in range(body.get("n", 1))]
            blocks = {(body.get("cache_salt"), *prompt[:end]) for end in range(BLOCK, len(prompt), BLOCK)}
            cached, self._blocks = BLOCK * len(blocks & self._blocks), self._blocks | blocks
            self._counts["num_preemptions_total"] += self.counts_preemptions
        usage = {"prompt_tokens": len(prompt), "completion_tokens": sum(len(row[0]) for row in rows)}
        usage |= {} if self.is_plain else {"prompt_tokens_details": {"cached_tokens": cached}}
        more = {"usage": usage} | ({"prompt_token_ids": prompt} if body.get("return_token_ids") else {})
        if not body.get("stream"):
            return {"choices": [_choice(body, index, *row) for index, row in enumerate(rows)]} | more
        pieces = []
        for index, (tokens, tops, text, reason) in enumerate(rows):
            pieces += [_choice(body, index, [token], [top], "", None) for token, top in zip(tokens, tops, strict=True)]
            pieces.append(_choice(body, index, [], [], text, reason))
        return [*({"choices": [each]} for each in pieces), {"choices": []} | more]

    def _row(self, prompt, body):
        seed = self.seed_of(body)
        draws = torch.Generator().manual_seed(random.getrandbits(32) if seed is None else seed)
        stops = [*([] if body.get("ignore_eos") else [self.tokenizer.eos_token_id]), *body.get("stop_token_ids", ())]
        new, tops, cache = [], [], None
        while len(new) < body["max_tokens"]:
            output = self.model(torch.tensor([new[-1:] or self.context_of(prompt, body)]), **{CACHE: cache})
            logits, cache = self.shaped(output.logits[0, -1], len(new)), getattr(output, CACHE)
            token = _chosen(_penalised(logits, prompt, self.history(new), body), body, draws)
            listed = [token, *logits.topk(body.get("top_logprobs") or body.get("logprobs", 0)).indices.tolist()]
            tops.append(dict(zip(listed, logits.log_softmax(-1)[listed].tolist(), strict=True)))
            new.append(token)
            text = self.text_of(new, body) if "stop" in body else ""
            if cuts := [text.index(each) for each in body.get("stop", ()) if each in text]:
                return new, tops, text[: min(cuts)], "stop"
            if token in stops:
                return new, tops, self.text_of(new, body), "stop"
        return new, tops, self.text_of(new, body), "length"


def _penalised(logits, prompt, history, body):
    counts, factor = (
        torch.bincount(torch.tensor(history).long(), minlength=len(logits)),
        body.get("repetition_penalty", 1),
    )
    seen = torch.isin(torch.arange(len(logits)), torch.tensor(prompt + history))
    logits = logits.where(~seen, torch.where(logits > 0, logits / factor, logits * factor))
    return logits - body.get("frequency_penalty", 0) * counts - body.get("presence_penalty", 0) * (counts > 0)


def _chosen(logits, body, draws):
    if not body["temperature"]:
        return int(logits.argmax())
    shares, tokens = (logits / body["temperature"]).softmax(-1).sort(descending=True)
    shares = shares[: body["top_k"]] if body.get("top_k", -1) > 0 else shares
    kept = (shares.cumsum(0) - shares < body.get("top_p", 1) * shares.sum()) & (
        shares >= body.get("min_p", 0) * shares[0]
    )
    return int(tokens[torch.multinomial(shares[kept], 1, generator=draws)])


def _choice(body, index, tokens, tops, text, reason):
    def entry(token, top):
        return {"token": f"token_id:{token}", "logprob": top[token]}

    if "messages" in body:
        steps = zip(tokens, tops, strict=True)
        logprobs = {
            "content": [entry(own, top) | {"top_logprobs": [entry(each, top) for each in top]} for own, top in steps]
        }
        said = {"delta" if body.get("stream") else "message": {"content": text}}
    else:
        named = [{f"token_id:{token}": value for token, value in top.items()} for top in tops]
        logprobs, said = {"tokens": [f"token_id:{token}" for token in tokens], "top_logprobs": named}, {"text": text}
    return {"index": index, "finish_reason": reason, "logprobs": logprobs if body.get("logprobs") else None} | said


@contextlib.contextmanager
def serving(scripted, port=0):
    """Yields the base URL, on loopback."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.reply(scripted.page(self.path))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_refused = scripted.is_plain and not isinstance(body.get("prompt"), list)
            try:
                answer = None if is_refused else scripted.answer(body)
            except RuntimeError as error:
                return self.reply({"error": {"message": str(error)}}, 500)
            return self.stream(answer) if isinstance(answer, list) else self.reply(answer)

        def reply(self, value, status=200):
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
            self.send_response(404 if value is None else status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def stream(self, pieces):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # The client may hang up.
                for data in [*(f"data: {each}\n\n".encode() for each in [*map(json.dumps, pieces), "[DONE]"]), b""]:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", port), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}/v1"
        finally:
            listener.shutdown()
