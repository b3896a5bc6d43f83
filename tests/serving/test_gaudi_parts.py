"""What the suite does for vllm-gaudi, as far as that shows without it."""

import sys

import pytest

from gaudi_models.base.options import EMULATED, RunOptions
from gaudi_models.base.traffic import Call, Wave
from gaudi_models.devices.compilations import compilations_in
from gaudi_models.engines.protocol import Compiled, Exchange, Profile
from gaudi_models.engines.serving.vllm_gaudi import (
    TESTED_COMMIT,
    TESTED_VLLM,
    Versions,
    emulators_gap,
    gaudi_environment,
    unwarmed_buckets,
    versions_in,
)
from gaudi_models.errors import OptionError
from gaudi_models.suite.gates.serving.compiling import late_compilations
from gaudi_models.triage.locate.vllm_taps import ServedRow
from tests.helpers import ROOT, run_program

GUEST = """
import traceback, torch, habana_frameworks.torch as htorch

region = torch.compile(lambda x: x * 2, backend="hpu_backend", dynamic=False)
for length in (2, 3, 2):
    x = region(torch.ones(length, device="hpu")) + 1
print(torch.hpu.get_device_name())
for asked in (
    "torch.ops.hpu.softmax_of_tomorrow(x)",
    "torch.ops.hpu.mixture_of_experts.fp4(x)",
    "torch.ops.hpu.block_softmax(x)",
    "torch.ops.hpu.block_softmax(x, x, x)",
    "htorch.hpu.new_function",
    "import habana_frameworks.torch.new_module",
    "htorch.hpu.metrics.metric_localcontext('cpu_fallback').__enter__()",
    "x + torch.ones(2)",
    "x[5]",
):
    try:
        exec(asked)
    except Exception:
        print("=====", traceback.format_exc())
"""


@pytest.mark.nightly
def test_another_program_gets_a_card_whose_gaps_are_told_from_its_own_faults(tmp_path):
    variables = gaudi_environment(RunOptions(device=EMULATED, emulated_card="gaudi3"), tmp_path)
    done = run_program(sys.executable, "-c", GUEST, PYTHONPATH=f"{tmp_path}:{ROOT}", **variables)
    card, *tracebacks = done.stdout.split("=====")
    assert (card.strip(), compilations_in(tmp_path)) == ("GAUDI3", 2), done.stderr
    *gaps, mixed, out_of_range = map(emulators_gap, tracebacks)
    words = "softmax_of_tomorrow", "fp4", "hpu::block_softmax", "5-D", "new_function", "new_module", "cpu_fallback"
    assert [word in (gap or "") for word, gap in zip(words, gaps, strict=True)] == [True] * 7, tracebacks
    assert mixed is out_of_range is None


def test_only_a_plain_wave_that_compiles_is_a_problem():
    said = "WARNING Configuration: ('decode', 4, 1, 32) was not warmed-up!\n" * 2
    plain, listing = Wave([Call([1], 2, listed=0)]), Wave([Call([1], 2, listed=5)])

    def judged(*compiled):
        return late_compilations(Exchange(Profile("model"), [plain, plain, listing], [], compiled=list(compiled)))

    assert judged() == ([], [])
    assert judged(Compiled(0), Compiled(0), Compiled(3)) == (
        [],
        ["2 waves compiled nothing after warm-up", "3 graphs were compiled for log-probabilities, which warm-up lacks"],
    )
    problem = "wave 2: 2 graphs were compiled after warm-up; warm-up left out decode at batch 4, length 1 and 32 blocks"
    assert judged(Compiled(0), Compiled(2, unwarmed_buckets(said)), Compiled(0)) == ([problem], [])


def test_other_versions_than_the_tested_ones_are_told():
    assert Versions(f"{TESTED_VLLM}+empty", TESTED_COMMIT).caveat is None
    assert Versions(TESTED_VLLM, f"0.24.1.dev7+g{TESTED_COMMIT}f").caveat is None
    for other in (Versions("0.28.0", TESTED_COMMIT), Versions(TESTED_VLLM, f"{TESTED_COMMIT}-dirty")):
        assert f"this is vllm-gaudi {other.plugin} with vLLM {other.vllm}" in other.caveat


def test_a_clone_on_the_path_is_named_by_its_commit(tmp_path):
    packages, clone = tmp_path / "packages", tmp_path / "clone"
    with pytest.raises(OptionError, match="lacks vLLM or vllm-gaudi"):
        versions_in(sys.executable, str(tmp_path))
    for name in ("vllm", "vllm_gaudi"):
        (info := packages / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    clone.mkdir()
    for folder in (packages, clone):
        (folder / "vllm_gaudi").mkdir()
        (folder / "vllm_gaudi" / "__init__.py").touch()
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m first"):
        run_program("git", *words.split(), cwd=clone)
    commit = run_program("git", "rev-parse", "--short=8", "HEAD", cwd=clone).stdout.strip()
    assert versions_in(sys.executable, str(packages)) == Versions("1", "1")
    assert versions_in(sys.executable, f"{clone}:{packages}") == Versions("1", commit)


def test_a_watched_row_is_found_among_its_neighbours_and_their_padding():
    row = ServedRow([5, 6, 7, 8])

    def found(tokens, positions):
        row.positions = positions
        return [list(span.positions) for span in row.follow([tokens])]

    assert found([9, 9, 5, 6, 7, 0], [0, 1, 0, 1, 2, -1]) == [[0, 1, 2]]
    assert found([4, 8], [3, 3]) == [[3]]
    assert found([8, 8], [3, 3]) == found([5, 9], [0, 1]) == []
