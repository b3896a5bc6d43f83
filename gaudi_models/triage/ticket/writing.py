"""The ticket's folder: the call, the script that replays it, and a short text to paste."""

import re
import shlex
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from gaudi_models.base.files import prepare_folder, write_atomically
from gaudi_models.base.options import EMULATED
from gaudi_models.devices.cards import driver_and_firmware
from gaudi_models.errors import GaudiModelsError, without_secrets
from gaudi_models.suite.cases.scenario import Scenario
from gaudi_models.suite.gates.ranks import ranks_for
from gaudi_models.suite.session import Suite
from gaudi_models.triage.hooks import watchable
from gaudi_models.triage.ticket import reproduce
from gaudi_models.triage.ticket.capture import Capture, WrongCall, capture

_PRIVATE = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH")
_PLAIN_VALUE = re.compile(r"[\w.,:+-]*")  # Anything else, such as a path or a URL, is the host's own business.


def write_ticket(suite: Suite, scenario: Scenario, folder: Path) -> str:
    """`scenario` fails on a Gaudi, and has exact requests. Returns a line that says what was found."""
    setup, call = ranks_for(replace(scenario, options=watchable(scenario.options)), suite.references, suite.workers)
    with tempfile.TemporaryDirectory(prefix="gaudi-models-calls-") as scratch:
        try:
            ranks: list[Capture] = call(capture, setup, list(scenario.requests), scratch)
        except GaudiModelsError as error:
            return f"none, since the fused ops could not be watched: {error}"
        found = min(ranks, key=lambda each: each.wrong.number if each.wrong else float("inf"))
        if not (wrong := found.wrong):
            return f"none, since each of the {found.checked:,} checked calls of fused ops is right for its inputs"
        prepare_folder(folder)
        shutil.copyfile(wrong.path, folder / reproduce.CALL_FILE)
    shutil.copyfile(reproduce.__file__, script := folder / Path(reproduce.__file__).name)
    host = {} if scenario.options.device == EMULATED else driver_and_firmware()
    write_atomically(folder / "ticket.md", without_secrets(_text(found, wrong, host, script.name)))
    return f"{wrong.kernel} is off by {wrong.error:.2g} against plain fp32; {folder} has the call, a script and a text"


def _text(found: Capture, wrong: WrongCall, host: dict[str, str], script: str) -> str:
    shown = {
        name: value if _PLAIN_VALUE.fullmatch(value) and not _PRIVATE.search(name) else ""
        for name, value in found.settings.items()
    }
    command = [*(f"{name}={shlex.quote(value)}" for name, value in shown.items() if value), "python", script]
    facts = {"Device": found.device, "torch": found.torch, **host}
    facts |= {"Also set, and withheld": names} if (names := ", ".join(n for n in shown if not shown[n])) else {}
    alone = f"Run alone from the file, the call is off by {wrong.error_alone:.3g}."
    if wrong.error_alone <= wrong.limit:
        alone += " That is within the limit, so the fault needs what the file lacks, such as strides or earlier calls."
    lines = [
        f"# `{wrong.kernel}` differs from plain fp32 by {wrong.error:.2g}",
        "",
        f"That is the norm of the difference over the norm of the result. Rounding explains up to {wrong.limit:g}.",
        alone,
        "",
        *(f"- {name}: {value}" for name, value in facts.items()),
        "",
        "Arguments:",
        "",
        *(f"    {each}" for each in wrong.arguments),
        "",
        f"To reproduce, with `{reproduce.CALL_FILE}` beside the script:",
        "",
        f"    {' '.join(command)}",
    ]
    return "\n".join(lines) + "\n"
