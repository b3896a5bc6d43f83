"""Gate 2 with another project's figures, for a case that has no threshold of its own yet."""

import re
from collections.abc import Callable, Mapping
from statistics import median

from gaudi_models.suite.cases.case import Case
from gaudi_models.suite.gates.throughput.rounds import Round, slowdown
from gaudi_models.suite.results import Outcome, Status
from gaudi_models.suite.store.thresholds import TOLERANCE, ImportedBaseline, ImportedFigure

# optimum-habana's workload: its short built-in prompts, continued greedily.
PROMPT_TOKENS = 8
NEW_TOKENS = 100
_ROUNDS_TO_FAIL = 3


def figures_for(baselines: Mapping[str, ImportedBaseline], device: str, case: Case) -> list[ImportedFigure]:
    """One for each batch size, smallest first."""
    cards = {"gaudi1" if word == "gaudi" else word for word in re.findall(r"\w+", device.lower())}
    wanted = (case.spec.source.lower(), case.world_size, case.fast_path, "bfloat16")
    alike = [
        figure
        for baseline in baselines.values()
        for figure in baseline.figures
        if figure.card in cards and (figure.model.lower(), figure.world_size, figure.fast_path, case.dtype) == wanted
    ]
    alike.sort(key=lambda figure: (figure.batch_size, figure.tokens_per_second))
    return list({figure.batch_size: figure for figure in alike}.values())  # the highest of each


def judge_imported(figure: ImportedFigure, time_round: Callable[[], Round]) -> Outcome:
    """Such a figure comes with no spread and no probe, so it fails only if every single run is too slow."""
    floor, tokens = (1 - TOLERANCE) * figure.tokens_per_second, figure.batch_size * NEW_TOKENS
    speeds: list[float] = []
    for _ in range(_ROUNDS_TO_FAIL):
        speeds += [tokens / (run.first_token + (NEW_TOKENS - 1) * run.decode) for run in time_round()]
        if median(speeds) >= floor:
            break
    summary = (
        f"{median(speeds):.1f} tokens/s at batch {figure.batch_size} against an imported "
        f"{figure.tokens_per_second:.1f} (limit -{TOLERANCE:.0%})"
    )
    if median(speeds) >= floor:
        return Outcome(Status.PASS, summary)
    if max(speeds) >= floor:
        return Outcome(Status.INCONCLUSIVE, f"the runs scatter too widely to tell: {summary}")
    return slowdown(f"slower in every run: {summary}", (figure.tokens_per_second / median(speeds) - 1) / TOLERANCE)
