"""A seeded sample of Cosmic Ray's mutants of our model code."""

import ast
import difflib
import random
from collections import defaultdict
from dataclasses import dataclass

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.plugins import get_operator, operator_names

from tests.helpers import ROOT

RUNTIME = "gaudi_models/runtime"
# The emulator is the suite's stand-in for a card, and CUDA's backend needs a GPU.
_LEFT_OUT = ("emulator/", "backends/cuda.py")


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    operator: str
    occurrence: int

    @property
    def id(self):
        return (
            f"{self.file.removeprefix(RUNTIME + '/')}:{self.line}:{self.operator.partition('/')[2]}:{self.occurrence}"
        )

    def source(self):
        return mutate_code((ROOT / self.file).read_text(), get_operator(self.operator)(), self.occurrence)

    def diff(self):
        lines = difflib.ndiff((ROOT / self.file).read_text().splitlines(), self.source().splitlines())
        return [f"{line[0]} {line[1:].strip()}" for line in lines if line[0] in "+-"]


def sample(seed, count):
    """Each place is as likely as any other, however many operators apply to it."""
    files = sorted(str(path.relative_to(ROOT)) for path in (ROOT / RUNTIME).rglob("*.py"))
    places = [each for file in files if not any(part in file for part in _LEFT_OUT) for each in _places(file)]
    chooser = random.Random(seed)
    chooser.shuffle(places)
    return [chooser.choice(mutants) for mutants in places[:count]]


def _places(file):
    source, found = (ROOT / file).read_text(), defaultdict(list)
    nodes, idle = list(ast_nodes(get_ast(source))), list(_idle(ast.parse(source)))
    for name in operator_names():
        if (kind := get_operator(name)).arguments():
            continue
        starts = (start for node in nodes for start, _ in kind().mutation_positions(node))
        for occurrence, start in enumerate(starts):
            if not any(
                (each.lineno, each.col_offset) <= start < (each.end_lineno, each.end_col_offset) for each in idle
            ):
                found[start].append(Mutant(file, start[0], name, occurrence))
    return [found[start] for start in sorted(found)]


def _idle(tree):
    """Yields the annotations, which compute nothing, and each family's sample, which is test data."""
    for node in ast.walk(tree):
        yield from filter(None, (getattr(node, "annotation", None), getattr(node, "returns", None)))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "SAMPLE":
            yield node
