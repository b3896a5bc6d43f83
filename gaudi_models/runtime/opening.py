"""Opening a device, real or emulated."""

import os

from gaudi_models.base.options import EMULATED, RunOptions
from gaudi_models.devices.mode import GELU_VARIABLE, set_mode
from gaudi_models.runtime.backends import create_backend
from gaudi_models.runtime.backends.base import Backend


def open_backend(options: RunOptions, guest: bool = False) -> Backend:
    """`guest` is for code that is not ours: see `emulator.install`."""
    if options.on_gaudi:
        set_mode(options)  # in time for lazy mode, and for the emulator; the backend checks what came of it
    if options.on_gaudi and not guest:
        os.environ[GELU_VARIABLE] = "0"  # Otherwise every GELU takes the tanh form. The first GELU reads this.
    if options.device == EMULATED:
        from gaudi_models.runtime import emulator

        emulator.install(options.emulated_card, options.emulated_release, guest)
    return create_backend(options)
