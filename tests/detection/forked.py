"""Ranks that are forked from this process, and import the package anew from another folder.

Every mutant needs fresh ranks, and importing torch in each would take longer than its cases.
"""

import contextlib
import os
import resource
import runpy
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import patch

import torch

from gaudi_models.devices import launch

_MOST_BYTES = 8 * 2**30  # A mutant may ask for any amount of memory.


def ranks_from(folder):
    return patch.object(launch, "subprocess", SimpleNamespace(Popen=lambda *args, **kw: _Rank(folder, *args, **kw)))


class _Rank:
    """It has as much of `subprocess.Popen` as a pool uses."""

    def __init__(self, folder, command, env, stderr, **_):
        (orders, to_rank), (from_rank, replies) = os.pipe(), os.pipe()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            _serve(folder, command[-1], env, (orders, replies, stderr.fileno()))
        os.close(orders)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(to_rank, "wb"), os.fdopen(from_rank, "rb")

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


def _serve(folder, module, environment, streams):
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.environ.update(environment)
        torch.set_num_threads(1)  # Threads that load weights would race to make torch's pool anew.
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        for name in [name for name in sys.modules if name.partition(".")[0] in ("gaudi_models", "tests")]:
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        runpy.run_module(module, run_name="__main__")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
