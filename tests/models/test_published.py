"""Real configs, built on the meta device."""

import json
from pathlib import Path

import pytest

from gaudi_models.runtime.models import read_config
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.parallel.group import RankGroup
from gaudi_models.runtime.parallel.plan import shard

WEIGHTS = {
    "gemma-3-1b-it": 999_885_952,
    "gemma-3-4b-it": 3_880_263_168,  # its text side
    "Phi-3.5-mini-instruct": 3_821_079_552,
    "phi-4": 14_659_507_200,
    "Phi-4-mini-instruct": 3_836_021_760,
    "granite-3.3-8b-instruct": 8_170_864_640,
    "gpt-oss-20b": 20_914_757_184,
    "DeepSeek-V2-Lite": 15_706_484_224,
    "DeepSeek-V3": 671_026_404_352,  # without the layer that drafts tokens
}


def unloaded(name):
    return Decoder(read_config(json.loads((Path(__file__).parent / "published" / f"{name}.json").read_text()), name))


@pytest.mark.parametrize("name", WEIGHTS)
def test_it_has_the_published_number_of_weights_and_can_be_split(name):
    model = unloaded(name)
    tied = model.lm_head.weight.numel() if model.config.tie_embeddings else 0
    assert sum(each.numel() for each in model.parameters()) - tied == WEIGHTS[name]
    assert shard(model, RankGroup(3, 4))


@pytest.mark.parametrize(("name", "size"), [("DeepSeek-V2-Lite", 31_104), ("DeepSeek-V3", 70_272)])
def test_the_bytes_of_a_token_in_a_bf16_cache(name, size):
    blocks = unloaded(name).attention_blocks
    assert sum(2 * heads * width for block in blocks for heads, width in block.cache_shapes) == size
