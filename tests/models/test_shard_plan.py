import pytest

from gaudi_models.base.options import RunOptions
from gaudi_models.errors import OptionError
from gaudi_models.runtime.backends import create_backend
from gaudi_models.runtime.loading import load_decoder
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.parallel.plan import deal_heads
from gaudi_models.suite.samples.specs import TINY


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (14, 2), (28, 4), (8, 1), (32, 8), (16, 16)])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_each_head_is_dealt_once_with_its_own_key(heads, kv_heads, ranks):
    pairs = []
    for mine, keys in deal_heads(heads, kv_heads, ranks):
        assert mine
        assert len(mine) % len(keys) == 0
        pairs += [(head, keys[place // (len(mine) // len(keys))]) for place, head in enumerate(mine)]
    assert pairs == [(head, head // (heads // kv_heads)) for head in range(heads)]


def test_more_ranks_than_heads_is_refused():
    with pytest.raises(OptionError, match="4 attention heads"):
        deal_heads(4, 4, 8)


def test_a_rank_holds_only_its_share_of_the_experts_and_the_rest():
    def stored_bytes(group):
        model = load_decoder(TINY["qwen2_moe"].checkpoint(), create_backend(RunOptions()), group)
        return sum(weight.untyped_storage().nbytes() for weight in model.parameters())

    assert stored_bytes(RankGroup(rank=1, size=4)) < 0.26 * stored_bytes(RankGroup())
