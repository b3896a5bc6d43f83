"""A prompt file gives its prompts, or an error that names the file and what is unclear."""

import json

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.prompt_sources import prompts_from_dataset, prompts_from_file


@pytest.fixture
def read(tmp_path):
    def run(name, content, column=None):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(text)
        return prompts_from_file(tmp_path / name, column, None)

    return run


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.csv", "id,prompt\ncase a,One\ncase b,Two\n", ["One", "Two"]),
        ("p.csv", "ID;Body\ncase a;One, two\n", ["One, two"]),
        ("p.csv", 'topic, Prompt\nrivers, "One, two"\n', ["One, two"]),
        ("p.csv", "topic,prompt\nsums,2+2\n", ["2+2"]),
        ("p.csv", 'prompt,n\n"One\ntwo",1\n\n,\nThree,2\n', ["One\ntwo", "Three"]),
        ("p.tsv", 'prompt\tn\n"Stop, she said\t1\nTwo\t2\n', ['"Stop, she said', "Two"]),
        ("p.tsv", 'prompt\tn\n"Stop," she said\t1\n', ['"Stop," she said']),
        ("p.tsv", 'prompt\tn\n"One\n""two"""\t1\n', ['One\n"two"']),
        ("p.jsonl", [{"task_id": "a/1", "answer": "Yes", "question": "One"}], ["One"]),
        ("p.jsonl", [{"uuid": "af-01", "body": "12"}, {"uuid": "af-02", "body": "Two"}], ["12", "Two"]),
    ],
)
def test_the_prompts_are_found(read, name, content, prompts):
    assert read(name, content) == prompts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.csv", "Name three rivers\nCount to ten\n", "line 1: .* must be the header"),
        ("p.tsv", "1\tHello\n2\tThere\n", "line 1: .* must be the header"),
        ("p.csv", "Prompts\nprompt\nOne\n", "line 2: this is a header too"),
        ("p.csv", "id,topic,body\n1,rivers,One\n", "name it with --column_name"),
        ("p.csv", "prompt,prompt\nOne,Two\n", "two columns are named 'prompt'"),
        ("p.csv", "prompt\nOne, two\n", "line 2: the row has 2 fields"),
        ("p.csv", "prompt,n\nOne\ntwo,1\n", "line 2: the row has 1 fields"),
        ("p.csv", "id,prompt\n1,One\n2,\n", "line 3 is empty in the column 'prompt'"),
        ("p.csv", 'prompt\nOne\n"Stop\nTwo\n', "line 3: .* put quotes around"),
        ("p.tsv", 'prompt\tn\n"Stop\t1\nA nail of 5"\t2\n', "line 2: a quote opens here"),
        ("p.jsonl", [{"instruction": "Translate", "input": "One"}], "name it with --column_name"),
        ("p.jsonl", [{"source": "web", "messages": [{"content": "One"}]}], "name it with --column_name"),
        ("p.jsonl", [{"id": "a", "prompt": [1, 2]}], "line 1 has no text in the column 'prompt'"),
    ],
)
def test_what_is_unclear_is_named(read, name, content, cause):
    with pytest.raises(GaudiModelsError, match=f"{name}.*{cause}"):
        read(name, content)


def test_a_dataset_folders_tables_are_read_as_files_are(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "dataset").mkdir()
    (folder / "train.csv").write_text("prompt\nOne\n")
    (folder / "test.csv").write_text("id,prompt\na,None\nb,Two\n")
    assert prompts_from_dataset(str(folder), None, None, None) == ["None", "Two"]
    (folder / "test.csv").write_text("prompt\nHello, world\n")
    with pytest.raises(GaudiModelsError, match=r"test\.csv, line 2"):
        prompts_from_dataset(str(folder), None, None, None)


def test_a_named_column_settles_both_the_header_and_the_column(read):
    assert read("p.csv", "Thema,Frage\nFlüsse,Eins\n", "Frage") == ["Eins"]
