import io
import json
import re

import pytest

from gaudi_models.base.request import BeamSearch, ContrastiveSearch, Penalties, Request
from gaudi_models.cli.main import build_parser, main
from gaudi_models.cli.refused import REFUSALS
from gaudi_models.inputs.text import load_tokenizer
from gaudi_models.runtime.generation.generator import Generator
from gaudi_models.suite.reference.model import load_reference
from gaudi_models.suite.reference.search import searched_tokens
from gaudi_models.suite.samples.specs import TINY
from tests.helpers import ROOT, edit_json, transformers_tokens

FIRST_PROMPT = "DeepSpeed is a machine learning framework"
CONVERSATION = ROOT / "examples" / "conversation.json"
STATS = (
    *("Throughput (including tokenization)", "Number of HPU graphs", "Memory allocated", "Max memory allocated"),
    *("Total memory available", "Graph compilation duration", "Device", "First token latency", "Next token latency"),
)


@pytest.fixture
def llama():
    return TINY["llama"].checkpoint()


@pytest.fixture
def generate(llama, tmp_path, capsys):
    """Returns results.json, with what was printed under "printed"; or the error, if the status was 2."""

    def run(*words, model=llama.folder):
        usual = f"--device cpu --warmup 0 --n_iterations 1 --max_new_tokens 12 --output_dir {tmp_path}".split()
        status = main(["generate", "--model_name_or_path", str(model), *usual, *map(str, words)])
        printed = capsys.readouterr()
        assert status in (0, 2)
        assert "Traceback" not in printed.err
        return printed.err if status else json.loads((tmp_path / "results.json").read_text()) | {"printed": printed.out}

    return run


def test_output_and_results(generate, llama):
    results, tokenizer = generate(), load_tokenizer(llama)
    prompt = tokenizer.encode(FIRST_PROMPT)
    assert results["token_ids"] == transformers_tokens(llama.folder, [prompt], 12)
    text = tokenizer.decode(prompt + results["token_ids"][0], skip_special_tokens=True)
    assert (results["input"], results["output"], results["dtype"]) == ([[FIRST_PROMPT]], [[text]], "float32")
    assert f"Input/outputs:\ninput 1: {(FIRST_PROMPT,)}\noutput 1: {(text,)}\n" in results["printed"]
    assert tuple(re.findall(r"^(\S.*?) += ", results["printed"].partition("Stats:")[2], re.MULTILINE)) == STATS


def test_hyphens_and_padding_at_batch_one_change_nothing(generate):
    flags = "--use-kv-cache --max-input-tokens 96 --use-flash-attention --flash-attention-causal-mask"
    assert generate(*flags.split())["token_ids"] == generate()["token_ids"]


@pytest.mark.parametrize("flag", ["--no-ignore_eos", "--no-ignore-eos"])
def test_a_row_ends_at_its_eos(generate, make_tiny, flag):
    folder = make_tiny("llama")
    [free] = generate(model=folder)["token_ids"]
    edit_json(folder / "config.json", eos_token_id=[2, free[4]])
    assert generate(model=folder)["token_ids"] == [free]
    assert generate(flag, model=folder)["token_ids"] == [free[: free.index(free[4]) + 1]]


def test_output_numbers_count_the_sequences_of_one_input(generate):
    results = generate("--do_sample", "--num_return_sequences", 2, "--prompt", "a", "b", "c", "--batch_size", 2)
    labels = re.findall(r"^(\w+ \d): ", results["printed"], re.MULTILINE)
    assert labels == [label for n in "123" for label in (f"input {n}", "output 1", "output 2")]
    assert len(set(map(tuple, results["token_ids"]))) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_conversation_gets_the_generation_prompt_and_one_bos(generate, llama, tmp_path, encoding):
    messages = json.loads(CONVERSATION.read_text())
    ids = load_tokenizer(llama).apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    (tmp_path / "chat.json").write_text(CONVERSATION.read_text(), encoding)
    assert generate("--chat_template", tmp_path / "chat.json")["token_ids"] == transformers_tokens(
        llama.folder, [ids], 12
    )


@pytest.mark.parametrize(
    ("content", "message"), [("[]", "expected a list"), ('[{"role": "user"}]', 'no "content"'), ("[{", "line 1")]
)
def test_a_bad_conversation_is_named(generate, tmp_path, content, message):
    (tmp_path / "chat.json").write_text(content)
    assert re.search(f"chat.json.*{message}", generate("--chat_template", tmp_path / "chat.json"))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--reuse_cache", "needs --use_kv_cache"),
        ("--use_kv_cache --reuse_cache --bucket_size 8", "needs --bucket_internal"),
        ("--flash_attention_causal_mask", "needs --use_flash_attention"),
        ("--use_flash_attention --flash_attention_fast_softmax --bf16", "needs a Gaudi"),
        ("--attn_softmax_bf16", "needs --bf16"),
        ("--hpu_mode lazy", "needs a Gaudi"),
        ("--emulated_card gaudi3", "needs --device hpu-emulated"),
        ("--device hpu-emulated --hpu_mode eager --use_hpu_graphs", "needs lazy mode"),
        ("--limit_hpu_graphs", "needs --use_hpu_graphs"),
        ("--temperature 0.5", "needs --do_sample"),
        ("--do_sample --top_p 0", "--top_p must be"),
        ("--force_words cat", "--force_words is not supported"),
        ("--num_beams 2 --do_sample", "exclude each other"),
        ("--num_beams 2 --num_return_sequences 3", "is more than --num_beams 2"),
        ("--num_beams 300", "wider than the vocabulary"),
        ("--penalty_alpha 0.6", "a --top_k of at least 2"),
        ("--repetition_penalty 0", "must be positive"),
        ("--column_name text", "need --dataset_name or --prompt_file"),
        ("--prompt a --prompt_file b", "keep one"),
        ("--prompt_file ./nowhere.txt", "nowhere.txt"),
        ("--peft_model .", "no PEFT adapter"),
        ("--profiling_record_shapes", "needs --profiling_steps"),
        ("--parallel_strategy ep", "ep is not supported"),
        ("--model_name_or_path ./nowhere", "./nowhere is not a folder"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_the_reason(generate, flags, reason):
    assert reason in generate(*flags.split())


def test_graphs_on_a_cpu_name_the_missing_compiler(generate, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "need a C++ compiler" in generate("--use_graphs")


def test_an_ascii_terminal_gets_escapes(llama, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    flags = "--device cpu --warmup 0 --n_iterations 1 --max_new_tokens 1 --prompt Zoë".split()
    assert main(["generate", "--model", str(llama.folder), *flags]) == 0
    assert rb"input 1: ('Zo\xeb',)" in terminal.buffer.getvalue()


def test_defaults_are_optimum_habanas():
    args = vars(build_parser().parse_args(["generate", "--model_name_or_path", "M"]))
    expected = {"batch_size": 1, "max_new_tokens": 100, "max_input_tokens": 0, "seed": 27, "bucket_size": -1}
    expected |= {"warmup": 3, "n_iterations": 5, "ignore_eos": True, "bf16": False, "use_kv_cache": False}
    assert {name: args[name] for name in expected} == expected


def test_the_manual_has_one_row_for_each_of_optimum_habanas_81_flags():
    manual = (ROOT / "docs/commands.md").read_text()
    rows = re.findall(r"^\| (`--.*?) \| (yes|no|no effect) \|", manual, re.MULTILINE)
    listed = [(name, verdict) for flags, verdict in rows for name in re.findall(r"`--(\w+)`", flags)]
    assert len(listed) == len(dict(listed)) == 81
    assert dict(listed).keys() <= vars(build_parser().parse_args(["generate", "--model", "M"])).keys()
    refused = {name for refusal in REFUSALS for name in refusal.flags} - {"csp"}
    assert {name for name, verdict in listed if verdict == "no"} == refused


@pytest.mark.parametrize(
    ("flags", "way"),
    [
        ("--num_beams 3 --num_return_sequences 2 --length_penalty 2", {"search": BeamSearch(3, 2, 2.0)}),
        ("--top_k 4 --penalty_alpha 0.6", {"search": ContrastiveSearch(4, 0.6)}),
        ("--repetition_penalty 1.5", {"penalties": Penalties(1.5)}),
        ("--input_embeds", {}),
        ("--batch_size 3 --attn_batch_split 2 --decode_attn_batch_split 3", {}),
    ],
)
def test_decoding_flags_give_the_references_tokens(generate, llama, flags, way):
    prompt = load_tokenizer(llama).encode(FIRST_PROMPT)
    wanted = searched_tokens(load_reference(llama), Request([prompt], 12, **way), prompt)
    assert generate("--use_kv_cache", *flags.split())["token_ids"][: len(wanted)] == wanted


def test_a_bad_word_is_not_written(generate, llama):
    tokenizer, [free] = load_tokenizer(llama), generate()["token_ids"]
    token = next(token for token in free if tokenizer.decode(token).isalnum())
    assert token not in generate("--bad_words", tokenizer.decode(token))["token_ids"][0]


def test_the_checkpoints_generation_config_fills_in_what_the_flags_leave_open(generate, make_tiny):
    folder = make_tiny("llama")
    plain, penalized = (generate("--repetition_penalty", each, model=folder)["token_ids"] for each in (1, 3))
    stops = [plain[0][9], plain[0][4]]
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 3, "eos_token_id": stops}))
    assert generate(model=folder)["token_ids"] == penalized != plain
    [stopped] = generate("--repetition_penalty", 1, "--no-ignore_eos", model=folder)["token_ids"]
    assert stopped == plain[0][: min(map(plain[0].index, stops)) + 1]


TEXTS = ["Zoë, 你好 🙂", 'He said "no"; twice', "third"]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("p.txt", "\r\n\r\n".join(TEXTS), "utf-16"),
        ("p.jsonl", "\n".join(json.dumps({"n": 1, "text": text}) for text in TEXTS), "utf-8-sig"),
        ("p.json", json.dumps(TEXTS), "utf-8"),
        ("my p.csv", 'text,n\r\n"Zoë, 你好 🙂",1\r\n"He said ""no""; twice",2\r\nthird,3\r\n,\r\n', "utf-8-sig"),
        ("p.csv", 'sep=;\n;text\n0;Zoë, 你好 🙂\n1;"He said ""no""; twice"\n2;third', "utf-8"),
    ],
    ids=["txt", "jsonl", "json", "csv", "csv_with_an_index"],
)
def test_prompts_from_a_file_are_each_answered_once(generate, tmp_path, name, content, encoding):
    (path := tmp_path / name).write_bytes(content.encode(encoding))
    found, wanted = generate("--prompt_file", path, "--batch_size", 2), generate("--prompt", *TEXTS, "--batch_size", 3)
    assert (found["input"], found["token_ids"]) == (wanted["input"], wanted["token_ids"])


def test_a_title_above_a_tables_header_is_no_prompt(generate, tmp_path):
    (tmp_path / "p.csv").write_text("My prompts,\ntext,n\nhello,1\n")
    assert "the first line must be the header" in generate("--prompt_file", tmp_path / "p.csv")


def test_prompts_from_a_dataset_folder(generate, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "dataset").mkdir()
    (folder / "test.jsonl").write_text("\n".join(json.dumps({"id": "x", "question": text}) for text in TEXTS))
    found = generate("--dataset_name", folder, "--column_name", "question", "--dataset_max_samples", 2)
    assert found["input"] == [[text] for text in TEXTS[:2]]
    assert "has no text in the column 'answer'" in generate("--dataset_name", folder, "--column_name", "answer")


def test_simulated_prompt_lengths_take_turns(generate, monkeypatch):
    widths, original = [], Generator.generate
    monkeypatch.setattr(
        Generator, "generate", lambda *args, **rest: widths.append(args[1].prompt_width) or original(*args, **rest)
    )
    generate("--simulate_dyn_prompt", 5, 70, 20, "--warmup", 1, "--n_iterations", 4)
    assert widths == [70, 20, 5, 5, 70, 20, 5]


def test_a_profile_holds_the_steps_asked_for(generate, tmp_path):
    generate("--use_kv_cache", "--profiling_warmup_steps", 2, "--profiling_steps", 3, "--profiling_record_shapes")
    events = json.loads((tmp_path / "rank0.pt.trace.json").read_text())["traceEvents"]
    lookups = [event["args"]["Input Dims"][1] for event in events if event.get("name") == "aten::embedding"]
    assert lookups == [[1, 1]] * 3
