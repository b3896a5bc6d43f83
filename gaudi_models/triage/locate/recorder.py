"""Keeping a model's tensors by row and position, with the padding taken out."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from gaudi_models.triage.hooks import on_host
from gaudi_models.triage.locate.alignment import Alignment, Span
from gaudi_models.triage.locate.operations import ROUTER, ROUTING, Point

# For one row: at each point, the values [W] of each position.
Values = dict[Point, dict[int, Tensor]]


class Recorder:
    def __init__(self, alignment: Alignment, kept: Mapping[int, Collection[int]]) -> None:
        """`kept` names the rows, and the positions of each. A router's few values are kept at every position."""
        self._alignment, self.kept = alignment, kept
        self.rows: dict[int, Values] = {row: defaultdict(dict) for row in kept}
        self.spans: list[Span] = []
        self.shape = (0, 0)  # [B, T] of the pass in progress

    def begin(self, tokens: Tensor) -> None:
        self.spans = [span for span in self._alignment.follow(tokens.tolist()) if span.row in self.kept]
        self.shape = (tokens.shape[0], tokens.shape[1])

    def note(self, point: Point, tensor: Tensor, everywhere: bool = False) -> None:
        """[B, T, W], or [B * T, W]. A shorter T holds each row's last tokens, as when logits are trimmed."""
        values = on_host(tensor).reshape(self.shape[0], -1, tensor.shape[-1])
        length = values.shape[1]
        for span in self.spans:
            for position in span.positions[-min(span.new, length) :]:
                if everywhere or position in self.kept[span.row] or point.operation in (ROUTER, ROUTING):
                    slot = span.slot(position) if length == self.shape[1] else position - span.positions.stop
                    self.rows[span.row][point][position] = values[span.batch, slot].clone()

    def forget(self, point: Point) -> None:
        """Takes back what the pass in progress has noted there."""
        for span in self.spans:
            for position in span.positions[-span.new :]:
                self.rows[span.row].get(point, {}).pop(position, None)

    def save(self, path: Path) -> None:
        tensors = {}
        for row, values in self.rows.items():
            for (layer, operation), found in filter(lambda item: item[1], values.items()):
                tensors[f"{row}/{layer}/{operation}/positions"] = torch.tensor(list(found))
                tensors[f"{row}/{layer}/{operation}/values"] = torch.stack(list(found.values()))
        save_file(tensors, path)


def load_rows(path: Path) -> dict[int, Values]:
    tensors = load_file(path)
    rows: dict[int, Values] = defaultdict(dict)
    for key in (key.removesuffix("/values") for key in tensors if key.endswith("/values")):
        row, layer, operation = key.split("/")
        positions = tensors[f"{key}/positions"].tolist()
        rows[int(row)][Point(int(layer), operation)] = dict(zip(positions, tensors[f"{key}/values"], strict=True))
    return rows
