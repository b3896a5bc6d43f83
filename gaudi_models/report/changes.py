"""A run's results sorted by what the morning after should make of them."""

from dataclasses import dataclass, field

from gaudi_models.devices.software import changed_values
from gaudi_models.suite.results import RED, TROUBLED, Result, Run, Status

_FAILING = (*RED, Status.KNOWN)


@dataclass
class Changes:
    new: list[Result] = field(default_factory=list)
    known: list[Result] = field(default_factory=list)  # declared, or failing in the earlier run too
    fixed: list[Result] = field(default_factory=list)
    infrastructure: list[Result] = field(default_factory=list)
    not_run: list[Result] = field(default_factory=list)
    passed: list[Result] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)

    @property
    def by_name(self) -> dict[str, list[Result]]:
        names = ("new", "known", "fixed", "infrastructure", "not_run", "passed")
        return {name.replace("_", " "): getattr(self, name) for name in names}


def changes_since(run: Run, earlier: Run | None) -> Changes:
    changes, before = Changes(), {result.key: result for result in earlier.results} if earlier else {}
    for result in run.results:
        was = before.pop(result.key, None)
        if result.status in _FAILING:
            same = was and was.status is result.status and was.evidence.symptoms[:1] == result.evidence.symptoms[:1]
            (changes.known if same or result.status is Status.KNOWN else changes.new).append(result)
        elif result.status is Status.PASS:
            (changes.fixed if was and was.status in _FAILING else changes.passed).append(result)
        elif result.status in TROUBLED:
            changes.infrastructure.append(result)
        else:
            changes.not_run.append(result)
    changes.not_run += [
        Result(was.id, was.gate, "NOT_RUN", "the earlier run had it, and this one does not") for was in before.values()
    ]
    if earlier:
        changes.versions = changed_values(_versions(earlier, run), _versions(run, earlier))
    return changes


def _versions(run: Run, other: Run) -> dict[str, str]:
    """A device names its release. One with a thread count differs by ranks, so only a wholly new set is news."""
    hardware = {} if set(run.hardware) & set(other.hardware) else {"hardware": "; ".join(run.hardware)}
    return run.software | ({"commit": run.commit} if run.commit else {}) | hardware
