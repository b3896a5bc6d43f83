"""Failures grouped by what they share and the passing cases lack."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gaudi_models.suite.results import Result, Status

_MOST_SHARED = 3

Traits = tuple[str, ...]


@dataclass(frozen=True)
class Group:
    label: str
    symptom: str
    failures: list[Result]
    passes: int  # cases that fit the label and pass all the same

    @property
    def example(self) -> Result:
        """One that was located, and that wrote real text if any did."""
        return min(self.failures, key=lambda each: (each.location is None, each.checkpoint.endswith("-tiny")))


def group_failures(failures: Sequence[Result], results: Sequence[Result]) -> list[Group]:
    """Largest first. `results` is the whole run."""
    groups: list[Group] = []
    for kind, alike in itertools.groupby(sorted(failures, key=_kind), _kind):
        judged = [each for each in results if each.gate == kind[0] and each.status in (Status.PASS, Status.REGRESSION)]
        groups += _split(list(alike), judged, kind[1])
    return sorted(groups, key=lambda group: -len(group.failures))


def _kind(result: Result) -> tuple[str, str]:
    return result.gate, next(iter(result.evidence.symptoms), result.status.value.lower())


def _split(failures: list[Result], judged: list[Result], symptom: str) -> Iterator[Group]:
    """Greedily: the traits that hold for the most failures and the fewest passes of the same checkpoints."""
    if not failures[0].checkpoint:
        yield Group(f"{'contract' if failures[0].gate == 'contract' else 'other'} tests", symptom, failures, 0)
        return
    checkpoints = {each.checkpoint for each in failures}
    passing = [each for each in judged if each.status is Status.PASS and each.checkpoint in checkpoints]
    against = Counter(traits for each in passing for traits in _subsets(each))
    while failures:
        support = Counter(traits for each in failures for traits in _subsets(each))
        shared = max(support, key=lambda traits: (support[traits] - against[traits], -len(traits)))
        if support[shared] <= against[shared]:  # scattered, as by a fault near the limit
            shared = max((traits for traits in support if support[traits] == len(failures)), key=lambda t: -against[t])
        members = [each for each in failures if _has(each, shared)]
        failures = [each for each in failures if not _has(each, shared)]
        mine = {each.checkpoint for each in members}
        passes = sum(each.checkpoint in mine and _has(each, shared) for each in passing)
        yield Group(_label(shared, members, judged), symptom, members, passes)


def _traits(result: Result) -> list[str]:
    words = list(result.axes.values())
    wider = (
        ("flash or flash_causal", {"flash", "flash_causal"}),
        ("buckets", {"bucket_external", "bucket_internal"}),
        ("several ranks", {"tp2", "tp4", "tp8"}),
    )
    return words + [name for name, values in wider if values.intersection(words)]


def _subsets(result: Result) -> Iterator[Traits]:
    return (each for size in range(_MOST_SHARED + 1) for each in itertools.combinations(_traits(result), size))


def _has(result: Result, traits: Traits) -> bool:
    return set(traits) <= set(_traits(result))


def _label(shared: Traits, members: list[Result], judged: list[Result]) -> str:
    evidence = [each.evidence for each in members]
    padded = all(each.only_padded_rows for each in evidence)
    decoding = all(each.bad_rows and all(row.step for row in each.bad_rows) for each in evidence)
    failing = {each.checkpoint for each in members}
    tried = {each.checkpoint for each in judged if _has(each, shared)}
    models = "all models" if len(failing) > 1 and failing >= tried else ", ".join(sorted(failing))
    when = (" with padding" if padded else "") + (" after the first token" if decoding else "")
    return f"{' and '.join(shared) or 'any flags'}{when}, {models}"
