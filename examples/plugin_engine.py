"""The smallest engine that the suite can judge: greedy decoding with no cache. See docs/judging-an-engine.md."""

from gaudi_models.engines import Engine, GeneratedRow, Request, RunOptions, Setup


class UncachedEngine(Engine):
    can_sample = False

    def __init__(self, folder: str) -> None:
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True).float()

    @classmethod
    def cannot(cls, setup: Setup) -> str | None:
        plain = setup.world_size == 1 and setup.options == RunOptions(attention="flash")
        return None if plain else "it has one way to run: SDPA in fp32, on the CPU"

    @classmethod
    def open(cls, setup: Setup) -> "UncachedEngine":
        return cls(setup.folder)

    def describe(self) -> str:
        return "the CPU, with no cache"

    def generate(self, request: Request) -> list[GeneratedRow]:
        return [self._continue(prompt, request) for prompt in request.prompts]

    def _continue(self, prompt: list[int], request: Request) -> GeneratedRow:
        import torch

        tokens: list[int] = []
        steps = []
        while len(tokens) < request.max_new_tokens:
            with torch.no_grad():
                top = self.model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1).topk(20)
            steps.append(dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
            tokens.append(int(top.indices[0]))
            if tokens[-1] in request.stop_token_ids:
                return GeneratedRow(tokens, steps, "stop")
        return GeneratedRow(tokens, steps, "length")
