"""A long row is scored in pieces, with the same result and in bounded memory."""

import json
import sys

import pytest
import torch

from gaudi_models.base import limits
from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.suite.reference import passes, spill
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import run_program

PROMPT, TOKENS = [3 + index * 7 % 250 for index in range(70)], list(range(50, 80))
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 32}
PEAK = """
import sys
from pathlib import Path
from gaudi_models.cli.main import main
status = main(sys.argv[1:])
print(status, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.parametrize(("family", "settings"), [("gemma2", {}), ("mistral", {}), ("llama", DYNAMIC)])
def test_pieces_with_a_cache_on_disk_give_the_same_figures(make_tiny, monkeypatch, family, settings):
    model = load_reference(DecoderCheckpoint(make_tiny(family, **settings)))
    whole, tokens = passes.score(model, PROMPT, TOKENS), passes.greedy_tokens(model, [PROMPT], 8)
    monkeypatch.setattr(passes, "_LONGEST_WHOLE", 16)
    monkeypatch.setattr(passes, "_PIECE", 16)
    monkeypatch.setattr(spill, "_MOST_IN_MEMORY", 0)
    pieces = list(passes.score_in_pieces(model, PROMPT, TOKENS, lead=20))
    assert max(piece.shape[1] for piece in pieces) <= 16
    torch.testing.assert_close(torch.cat(pieces, 1)[:, 20:], whole, atol=2e-4, rtol=0)
    assert passes.greedy_tokens(model, [PROMPT], 8) == tokens


def recording(path, prompt_length, steps):
    """Its figures are made up, so the verdict is a regression, which also makes the reference write its own text."""
    row = {"prompt_token_ids": [5] * prompt_length, "token_ids": [7] * steps, "top_logprobs": [{"7": -0.1}] * steps}
    path.write_text(json.dumps(row | {"finish_reason": "length", "max_new_tokens": steps, "dtype": "float32"}))
    return path


def test_a_row_past_the_limit_is_refused_at_once(command, tmp_path):
    path = recording(tmp_path / "run.jsonl", limits.REPLAYED_TOKENS, 1)
    status, output = command("check", "--model", TINY["llama"].checkpoint().folder, "--recorded", path)
    assert (status, "the limit is 131,072" in output) == (2, True)


@pytest.mark.nightly
@pytest.mark.parametrize(("prompt_length", "steps"), [(20_000, 2), (10, 10_240)])
def test_a_very_long_row_takes_under_two_gigabytes(make_tiny, tmp_path, prompt_length, steps):
    folder, path = make_tiny("qwen2", vocab_size=151_936), recording(tmp_path / "run.jsonl", prompt_length, steps)
    done = run_program(sys.executable, "-c", PEAK, "check", "--model", folder, "--recorded", path)
    status, kibibytes = map(int, done.stdout.split()[-2:])
    assert status == 1, done.stdout + done.stderr
    assert 1024 * kibibytes < 2e9
