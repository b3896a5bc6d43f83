"""The Python API on several ranks, and what travels between them."""

from unittest.mock import Mock

import torch

from gaudi_models.base.request import Request
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.parallel.group import join_ranks, start_deepspeed
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY
from tests.api.pairs import TOKENS, assert_close, ours, theirs
from tests.helpers import PROMPTS, load_engine


def tensor_parallel_pass(family: str) -> list[list[int]]:
    model = ours(family, tensor_parallel=True)
    found, wanted = (each(TOKENS, output_attentions=True) for each in (model, theirs(family)))
    assert_close((found.logits, found.attentions), (wanted.logits, wanted.attentions))
    torch.manual_seed(torch.distributed.get_rank())
    return model.generate(TOKENS, do_sample=True, repetition_penalty=1.2).tolist()


def test_tensor_parallel_ranks_are_right_and_sample_alike_whatever_their_seeds(suite):
    one, other = suite.workers.pool(2).call(tensor_parallel_pass, "qwen3_moe", seconds=120)
    assert one == other


def save_under_zero_3(folder: str) -> float:
    import deepspeed

    model = ours("mixtral").train()
    group = join_ranks(model._backend)
    start_deepspeed(model._backend, group.rank, group.size)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    engine.step()
    model.save_pretrained(folder)
    with torch.no_grad():
        return engine(TOKENS, labels=TOKENS).loss.item()


def test_a_model_that_zero_has_split_is_saved_whole(suite, tmp_path):
    loss, _ = suite.workers.pool(2).call(save_under_zero_3, str(tmp_path), seconds=120)
    after, before = (
        each(TOKENS, labels=TOKENS).loss for each in (load_reference(DecoderCheckpoint(tmp_path)), theirs("mixtral"))
    )
    assert abs(after - loss) < 1e-4 < 1 < before - after


def order_of_work(parts: int) -> list[str]:
    engine, events = load_engine(TINY["llama"].checkpoint().folder, batch_split=parts), []
    block, comm = engine.model.attention_blocks[0], engine.group.comm

    def all_reduce(tensor, **keywords):
        work = comm.all_reduce(tensor, **keywords)
        events.append("send")
        return Mock(wait=lambda: (events.append("wait"), work.wait()))

    block.core.register_forward_hook(lambda *_: events.append("attend"))
    engine.group.comm = Mock(wraps=comm, all_reduce=all_reduce)
    try:
        engine.generator.generate(Request(PROMPTS, 1))
    finally:
        engine.group.comm = comm
    return events[events.index("attend") :][: 3 * parts]


def test_each_parts_sum_travels_while_the_next_part_is_computed(suite):
    assert suite.workers.pool(2).call(order_of_work, 3, seconds=120) == [["attend", "send"] * 3 + ["wait"] * 3] * 2
