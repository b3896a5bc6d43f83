"""Saving traffic as a script that sends it again."""

import hashlib
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from gaudi_models.base.files import printable, write_atomically
from gaudi_models.base.traffic import Wave
from gaudi_models.engines.protocol import Profile, Server
from gaudi_models.engines.serving.bodies import body_of, route_of
from gaudi_models.errors import GaudiModelsError, without_secrets

_TEMPLATE = Path(__file__).with_name("replay_script.py")
_PLACE = "SAVED: dict[str, Any] = {}"
_USUAL_URL = "http://localhost:8000/v1"


@dataclass(frozen=True)
class Expected:
    """What the reference gives at one step of a call."""

    tokens_before: list[int]
    logprobs: list[tuple[int, float]]
    tolerance: float  # in a log-probability


def save_script(
    folder: Path,
    server: Server,
    profile: Profile,
    waves: Sequence[Wave],
    finding: str,
    expected: Mapping[tuple[int, int], Expected] | None = None,
) -> str:
    """Returns the words that name the script. `expected` is by wave and call."""

    def request(place: tuple[int, int]) -> dict[str, object]:
        call, right = waves[place[0]].calls[place[1]], (expected or {}).get(place)
        asked = {"route": route_of(call), "body": body_of(call, profile, "fresh")}
        return asked | {"after": call.after, "cancelled_at": call.cancelled_at, "expected": right and asdict(right)}

    saved = {
        "server": printable(profile.name),
        "finding": printable(without_secrets(finding)),
        "base_url": server.base_url or _USUAL_URL,
        "timeout": server.timeout,
        "waves": [
            {"at_once": wave.at_once, "requests": [request((number, index)) for index in range(len(wave.calls))]}
            for number, wave in enumerate(waves)
        ],
    }
    # Each line is a literal of its own, so nothing in a prompt can become code.
    parts = json.dumps(saved).replace('{"route"', '\n{"route"').splitlines()
    literal = "".join(f"\n    {part!r}" for part in parts)
    text = _TEMPLATE.read_text(encoding="utf-8").replace(_PLACE, f"SAVED = json.loads({literal}\n)")
    path = folder / f"requests-{hashlib.sha256(text.encode()).hexdigest()[:10]}.py"
    try:
        write_atomically(path, text)
    except GaudiModelsError as error:  # The verdict matters more.
        return f"the requests were not saved: {error}"
    return f"send the requests again with: python {shlex.quote(str(path))}"
