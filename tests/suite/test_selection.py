import itertools
from dataclasses import replace

import pytest

from gaudi_models.base.options import HPU_MODES
from gaudi_models.errors import OptionError
from gaudi_models.suite.cases.case import AXES, WORLD_SIZES, Case, parse_case
from gaudi_models.suite.cases.matrix import cells, vary
from gaudi_models.suite.cases.platform import Platform
from gaudi_models.suite.cases.selection import Selection, check_cases
from gaudi_models.suite.samples.specs import CORE, NAMED, SMALL, SPECS, TINY

MAIN_AXES = ("spec", "attention", "reuse_cache", "bucketing", "world_size", "dtype")
CORE_SPECS = [TINY[family] for family in CORE]
MATRIX = cells(SPECS["tiny"], WORLD_SIZES)


def pairs(cases):
    values = ([(axis, getattr(case, axis)) for axis in MAIN_AXES] for case in cases)
    return {pair for each in values for pair in itertools.combinations(each, 2)}


def test_the_matrix_has_120_cells_a_family_and_their_ids_read_back():
    assert len({case.id for case in MATRIX}) == 120 * len(TINY)
    assert [parse_case(case.id, SPECS["tiny"]) for case in MATRIX] == MATRIX


def test_an_id_names_only_the_first_axes_and_what_differs_from_a_default():
    assert Case(TINY["qwen2_moe"], world_size=4).id == "qwen2_moe-tiny-flash-reuse-bucket_internal-tp4-bf16"


@pytest.mark.parametrize("case_id", ["llama-tiny", "llama-tiny-flash-reuse-bucket_external-tp1-bf16", "gpt2-tiny"])
def test_a_wrong_id_is_refused(case_id):
    with pytest.raises(OptionError, match="is not a case id"):
        parse_case(case_id, SPECS["tiny"])


def test_an_lm_eval_id_is_answered_with_the_options_that_run_it():
    with pytest.raises(OptionError, match=f"--gate lm-eval --case {MATRIX[0].id}$"):
        parse_case(f"{MATRIX[0].id}-rows16", SPECS["tiny"])


def test_plain_pytest_runs_every_one_rank_cell_and_every_pair_on_two_and_four():
    cases = Selection().output_cases()
    assert set(cells(SPECS["tiny"], [1])) <= set(cases)
    assert pairs(cells(CORE_SPECS, [2, 4])) <= pairs(case for case in cases if case.world_size > 1)
    assert {case.spec for case in cases if case.workload == "chat"} >= set(SPECS["tiny"])
    assert {case.spec for case in cases if case.fast_path} >= set(SPECS["tiny"])


def test_a_world_size_runs_its_cells_and_one_small_case_a_family():
    cases = Selection(world_sizes=(4,)).output_cases()
    assert set(cells(SPECS["tiny"], [4])) <= set(cases)
    assert {case.world_size for case in cases} == {4}
    assert sorted(case.spec.family for case in cases if case.spec.tier == "small") == sorted(SMALL)


def test_the_nightly_keeps_each_case_on_which_the_faults_and_mutants_were_counted():
    cases, plain = Selection(nightly=True).output_cases(), Selection().output_cases()
    assert {case for case in plain if not case.emulated_card} <= set(cases)
    assert {(case.spec, case.world_size) for case in cases} >= set(itertools.product(TINY.values(), WORLD_SIZES))
    assert {case.spec for case in cases} >= set(SMALL.values())


def test_named_world_sizes_get_the_whole_matrix_and_every_pair_of_the_small_tier():
    cases = Selection(world_sizes=WORLD_SIZES, nightly=True).output_cases()
    assert set(MATRIX) <= set(cases)
    assert pairs(cells(SPECS["small"], WORLD_SIZES)) <= pairs(c for c in cases if c.spec.tier == "small")


def test_plain_pytest_covers_the_emulated_card():
    cases = [case for case in Selection().output_cases() if case.emulated_card]
    for axis in ("attention", "softmax", "recompute", "fused_ops", "fast_path"):
        assert {getattr(case, axis) for case in cases} == set(AXES[axis]), axis
    assert {(case.hpu_mode, case.world_size) for case in cases} == set(itertools.product(HPU_MODES, (1, 4)))
    assert [parse_case(case.id, NAMED.values()) for case in cases] == cases


def test_on_a_gaudi_every_one_rank_cell_runs_in_both_modes_with_that_modes_fast_path():
    cases = Selection(nightly=True, platform=Platform("hpu")).output_cases()
    assert set(vary(cells(SPECS["tiny"], [1]), hpu_mode=HPU_MODES)) <= set(cases)
    assert {(case.hpu_mode, case.fast_path) for case in cases if case.fast_path} == {
        ("lazy", "graphs"),
        ("lazy", "decode_graphs"),
        ("eager", "compile"),
    }


def test_the_nightly_has_each_feature_on_each_core_family():
    cases = Selection(nightly=True).output_cases()
    for word in ("beams", "contrastive", "penalties", "processors", "lora", "prefix", "embeds", "batch_split"):
        assert {case.spec for case in cases if word in case.words.values()} >= set(CORE_SPECS), word
    assert len({(case.reuse_cache, case.bucketing) for case in cases if case.workload == "beams"}) == 5


def test_the_nightly_trains_each_core_family_in_each_way_on_one_two_and_four_ranks():
    cases = [case for case in Selection(nightly=True).training_cases() if case.spec in CORE_SPECS]
    ways = filter(None, AXES["training"])
    assert {(case.spec, case.training) for case in cases} == set(itertools.product(CORE_SPECS, ways))
    assert {(case.spec, case.world_size) for case in cases} == set(itertools.product(CORE_SPECS, (1, 2, 4)))
    assert [parse_case(case.id, NAMED.values()) for case in cases] == cases


@pytest.mark.parametrize("family", [family for family in TINY if family not in CORE])
def test_a_family_outside_the_core_meets_each_mechanism(family):
    def words(selection):
        cases = selection.output_cases() + selection.training_cases()
        return {word for case in cases if case.spec.family == family for word in case.id.split("-")}

    assert words(Selection()) >= {"tp2", "tp4", "tiny_gptq", "long", "chat", "train", "graphs"}
    assert words(Selection(nightly=True)) >= {"tp8", "tiny_odd", "tiny_bare", "edges", "flash_fp8", "train_ulysses"}
    assert words(Selection(world_sizes=(2,))) >= {"beams", "contrastive", "lora", "embeds", "batch_split"}


def test_a_segmentation_id_has_only_the_axes_that_apply():
    cases = Selection(tiers=("full",), platform=Platform("hpu", "lazy")).segmentation_cases()
    assert "clipseg-full-bf16-graphs-lazy_mode" in [case.id for case in cases]
    assert [parse_case(case.id, NAMED.values()) for case in cases] == cases


def test_a_checkpoint_is_loaded_once_for_all_its_cells():
    cases = [case for case in Selection(nightly=True).output_cases() if not case.fp8]
    loads = [key for key, _ in itertools.groupby(cases, lambda c: (c.world_size, c.spec, c.dtype, c.adapter))]
    assert len(loads) == len(set(loads))


def test_a_named_case_keeps_its_own_mode_and_card():
    case = Case(TINY["llama"], hpu_mode="lazy")
    assert Platform("hpu").named(case) == [case]
    assert Platform().named(replace(case, emulated_card="gaudi3"))[0].options("cpu").device == "hpu-emulated"
    with pytest.raises(OptionError, match="needs --device hpu"):
        Platform().named(case)


@pytest.mark.parametrize(
    ("axes", "precision"),
    [({}, "bfloat16"), ({"softmax": "bf16"}, "bfloat16_scores"), ({"softmax": "fast"}, "bfloat16_scores")],
)
def test_only_a_case_that_asks_for_rounded_scores_gets_their_limit(axes, precision):
    assert Case(TINY["qwen2"], hpu_mode="lazy", **axes).options("hpu").precision == precision


def test_check_covers_each_path_cache_mode_and_dtype():
    cases = check_cases(SMALL["llama"], ranks=2, chat=True)
    assert {(case.attention, case.dtype) for case in cases} == set(
        itertools.product(AXES["attention"], ("float32", "bfloat16"))
    )
    assert len({(case.reuse_cache, case.bucketing) for case in cases}) == 5
    assert [case.world_size for case in cases].count(2) == 1
