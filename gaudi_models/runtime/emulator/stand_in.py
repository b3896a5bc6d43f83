"""Linked as `habana_frameworks.py` on another program's path, this gives each of its processes an emulated card."""

import importlib
import os
import sys

from gaudi_models.devices.mode import CARD_VARIABLE
from gaudi_models.runtime import emulator

if __name__ == "habana_frameworks":
    del sys.modules[__name__]
    card, release = os.environ[CARD_VARIABLE].split()
    emulator.install(card, release, guest=True)
    importlib.import_module(__name__)
