"""--prompts reads plain prompts and chats, and refuses what it would have to guess."""

import json

import pytest

from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.prompt_file import PromptFile

HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = [{"role": "system", "content": "Be brief"}, *HELLO]


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def read(folder, name, text, **how):
    (folder / name).write_text(text)
    return PromptFile(str(folder / name), **how)


@pytest.mark.parametrize(
    ("name", "text", "how", "expected"),
    [
        ("a.txt", " Hello \n\n# 2\r\n", {}, [" Hello ", "# 2"]),
        ("a.txt", "Hello", {"as_chats": True}, [HELLO]),
        (
            "a.jsonl",
            lines({"id": 1, "prompt": "Once"}, {"messages": HELLO}, "Twice", BRIEF),
            {},
            ["Once", HELLO, "Twice", BRIEF],
        ),
        ("a.jsonl", lines({"prompt": HELLO, "answer": "Hi"}), {}, [HELLO]),
        ("a.jsonl", lines({"custom_id": "1", "body": {"model": "m", "messages": HELLO}}), {}, [HELLO]),
        ("a.jsonl", lines({"conversations": [{"from": "human", "value": "Hello"}]}), {}, [HELLO]),
        (
            "a.jsonl",
            lines({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]}),
            {},
            [HELLO],
        ),
        ("a.jsonl", lines({"prompt": "Once", "chosen": HELLO}), {"column": "chosen"}, [HELLO]),
        ("a.jsonl", lines({"prompt": "Once", "messages": HELLO}), {"column": "prompt"}, ["Once"]),
        ("a.json", json.dumps(BRIEF), {}, [BRIEF]),
        ("a.json", json.dumps({"messages": BRIEF}), {}, [BRIEF]),
        ("a.json", json.dumps([HELLO, BRIEF]), {}, [HELLO, BRIEF]),
        ("a.csv", "System;Prompt\nBe brief;Hello\n;Once", {}, [BRIEF, "Once"]),
        ("a.csv", "system,prompt\n ,Once", {}, ["Once"]),
        ("a.tsv", f"messages\n{json.dumps(HELLO)}", {}, [HELLO]),
    ],
)
def test_each_form(tmp_path, name, text, how, expected):
    assert [prompt.content for prompt in read(tmp_path, name, text, **how).prompts] == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "\n \n", "holds no prompt"),
        ("a.xlsx", "Hello", "save it as"),
        ("a.txt", lines({"prompt": "Once"}, {"prompt": "Twice"}), "name it .jsonl"),
        ("a.jsonl", lines({"messages": HELLO}, {"messages": [{"role": "user"}]}), "line 2, message 1 needs"),
        ("a.jsonl", lines({"messages": HELLO}, {"messages": []}), "line 2"),
        ("a.jsonl", lines({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "not text"),
        ("a.jsonl", lines({"messages": HELLO, "tools": "weather"}), "line 1: the tools"),
        ("a.jsonl", lines({"prompt": "Once"}, {"prompt": ""}), "line 2 is empty"),
        ("a.csv", "id,system\n1,Be brief", "cannot tell which"),
        ("a.csv", "id,messages\n1,Hello", "line 2: a chat must be written as JSON"),
    ],
)
def test_what_cannot_be_read_names_its_place(tmp_path, name, text, cause):
    with pytest.raises(GaudiModelsError, match=cause):
        read(tmp_path, name, text).prompts  # noqa: B018


def test_the_digest_follows_the_prompts_and_not_the_files_name(tmp_path):
    first = read(tmp_path, "a.txt", "Hello").digest
    assert read(tmp_path, "b.txt", "Hello\n").digest == first
    assert first not in {
        read(tmp_path, "a.txt", "Hullo").digest,
        read(tmp_path, "a.txt", "Hello", max_new_tokens=9).digest,
    }
