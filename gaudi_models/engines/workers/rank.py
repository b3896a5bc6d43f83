"""One rank of a pool: reads an order from each line of stdin, and answers on one line of stdout."""

import contextlib
import faulthandler
import json
import os
import pkgutil
import signal
import sys
import traceback
import typing
from typing import Any

from gaudi_models.base.garbage import spare_the_collector
from gaudi_models.base.records import from_plain, to_plain
from gaudi_models.devices.launch import end_with_parent
from gaudi_models.engines.workers.pool import REFUSALS
from gaudi_models.errors import GaudiModelsError, first_line, is_out_of_memory


def serve() -> None:
    spare_the_collector()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    end_with_parent()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)


def _answer(order: dict[str, Any]) -> dict[str, Any]:
    try:
        job = pkgutil.resolve_name(order["job"])
        *kinds, result_type = typing.get_type_hints(job).values()
        arguments = list(map(from_plain, kinds, order["arguments"]))
        with pkgutil.resolve_name(order["fault"])() if order["fault"] else contextlib.nullcontext():
            return {"result": to_plain(job(*arguments), result_type)}
    except GaudiModelsError as error:
        return {"kind": next(name for name, kind in REFUSALS.items() if isinstance(error, kind)), "error": str(error)}
    except Exception as error:
        traceback.print_exc()
        memory = is_out_of_memory(error)
        return {"kind": "memory" if memory else "crash", "error": f"{type(error).__name__}: {first_line(error)}"}


if __name__ == "__main__":
    serve()
