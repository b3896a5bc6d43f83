"""A checkpoint of any shape whose weights are drawn as they are read, so that none is stored."""

import json

import torch
from safetensors.torch import save_file

from gaudi_models.runtime.models.checkpoint import DecoderCheckpoint
from gaudi_models.runtime.models.decoder import Decoder
from gaudi_models.runtime.weights import HEAD, stored_name

_GROUP_SIZE = 128
_SPREAD = 0.02


class RandomCheckpoint(DecoderCheckpoint):
    def __init__(self, folder, settings, gptq=False):
        packing = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP_SIZE, "desc_act": False, "sym": True}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(settings | ({"quantization_config": packing} if gptq else {})))
        super().__init__(folder)
        self._shapes = {}
        for name, weight in Decoder(self.config).named_parameters():
            name, shape = stored_name(name), tuple(weight.shape)
            module, _, last = name.rpartition(".")
            if len(shape) == 3:
                self._shapes |= {f"{module}.{expert}.{last}.weight": shape[1:] for expert in range(shape[0])}
            elif gptq and name.endswith("_proj.weight"):
                (outputs, inputs), groups = shape, shape[1] // _GROUP_SIZE
                parts = {"qweight": (inputs // 8, outputs), "qzeros": (groups, outputs // 8)}
                self._shapes |= {f"{module}.{part}": size for part, size in parts.items()}
                self._shapes[f"{module}.scales"] = groups, outputs
            elif name != HEAD or not self.config.tie_embeddings:
                self._shapes[name] = shape
        save_file({}, empty := folder / "model.safetensors")
        self.tensor_files = dict.fromkeys(self._shapes, empty)

    def shape(self, name):
        return self._shapes[name]

    def view(self, name, index=(slice(None),)):
        shape = torch.empty(self._shapes[name], device="meta")[index].shape
        if name.endswith(".qweight"):
            return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
        if name.endswith(".qzeros"):
            return torch.full(shape, 0x77777777, dtype=torch.int32)
        if name.endswith((".scales", "norm.weight")):
            return torch.full(shape, _SPREAD / 4 if name.endswith(".scales") else 1 - self.config.norm_offset)
        return (torch.rand(shape, dtype=torch.bfloat16) - 0.5) * (_SPREAD * 12**0.5)
