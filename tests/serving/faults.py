"""Faults of a scripted server. tests/peers puts others into a real vLLM."""

from tests.serving.scripted import BLOCK, Scripted


class Truncating(Scripted):
    def context_of(self, prompt, body):
        return prompt[-64:]


class AddingBos(Scripted):
    def context_of(self, prompt, body):
        return [self.tokenizer.bos_token_id, *prompt]


class LosingCachedBlocks(Scripted):
    def context_of(self, prompt, body):
        is_cached = (body.get("cache_salt"), *prompt[:BLOCK]) in self._blocks
        return prompt[BLOCK:] if is_cached and len(prompt) > BLOCK else prompt


class WrongInDecode(Scripted):
    def shaped(self, logits, step):
        return logits * (1.2 if step else 1)


class StalePenalties(Scripted):
    def history(self, new):
        return new[:-1]


class Unseeded(Scripted):
    def seed_of(self, body):
        return None


class OtherTemplate(Scripted):
    def rendered(self, messages):
        return super().rendered([{"role": "system", "content": "Hi"}, *messages])


class SecondBos(Scripted):
    def rendered(self, messages):
        return [self.tokenizer.bos_token_id, *super().rendered(messages)]


class SpoiltStream(Scripted):
    def text_of(self, tokens, body):
        return super().text_of(tokens, body) * (2 if body.get("stream") else 1)


class ShowingItsSymbols(Scripted):
    """A tiny model's random bytes are seldom UTF-8, and must not hide this."""

    def text_of(self, tokens, body):
        return "".join(self.tokenizer.convert_ids_to_tokens(tokens))


class FailingOnLongPrompts(Scripted):
    def context_of(self, prompt, body):
        if len(prompt) > 64 and body.get("logprobs"):
            raise RuntimeError("the engine core has died")
        return prompt


class DyingAfterItsLastAnswer(Scripted):
    """The longest prompt of `blocks` comes last."""

    is_dead = False

    def context_of(self, prompt, body):
        if self.is_dead:
            raise RuntimeError("the engine core has died")
        self.is_dead = len(prompt) + body["max_tokens"] == self.context and bool(body.get("logprobs"))
        return prompt


def ignoring(*fields):
    return type("Ignoring", (Scripted,), {"ignored": fields})


class IgnoringMinP(Scripted):
    ignored, context = ("min_p",), 1024  # The chats need that room.


class Plain(Scripted):
    is_plain = True
