"""Copies of the checkpoints in written/, and changes to them."""

import json
import shutil

from safetensors.torch import load_file, save_file

from gaudi_models.suite.samples.specs import TINY
from tests.formats.write_files import SHARED, WRITTEN
from tests.helpers import edit_json

NAMES = sorted(path.name for path in WRITTEN.iterdir() if path.is_dir())


def copy_of(name, parent):
    folder = shutil.copytree(WRITTEN / name, parent / name)
    edit_tensors(folder, lambda tensors: tensors.update(load_file(SHARED)))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY["llama"].files().folder / file, folder)
    return folder


def edit_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def edit_declaration(folder, **changes):
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=declared | changes)


def edit_recording(path, **changes):
    rows = [json.loads(line) | changes for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
