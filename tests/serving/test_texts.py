"""What a server's text may be, where its tokens are no UTF-8."""

import pytest

from gaudi_models.engines.protocol import GeneratedRow
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.suite.gates.outputs.texts import wrong_text
from gaudi_models.suite.samples.specs import TINY


@pytest.mark.parametrize(
    ("is_cut", "text", "is_right"),
    [
        (False, "a \ufffdb", True),
        (False, "a b", True),
        (False, "aĠ\ufffdb", False),
        (False, "Hi éa \ufffdb", False),
        (True, "Hi \ufffda \ufffdb", True),
    ],
)
def test_a_decoder_may_drop_bad_bytes_and_adds_nothing(is_cut, text, is_right):
    tokenizer = load_tokenizer(TINY["llama"].checkpoint())
    prompt, tokens = (tokenizer.encode(each, add_special_tokens=False) for each in ("Hi é", "a éb"))
    row = GeneratedRow(tokens[:3] + tokens[4:], [], "length", text)
    assert (wrong_text(tokenizer, prompt[: -1 if is_cut else None], row) is None) == is_right
