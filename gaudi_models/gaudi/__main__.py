"""`make test_hpu` asks this first, so that a host with no card fails before anything is installed."""

import sys

from gaudi_models.errors import DeviceError
from gaudi_models.gaudi.cards import require_cards

try:
    print("Cards:", ", ".join(map(str, require_cards())))
except DeviceError as error:
    print(f"error: {error}\nTo run the same tests with no card: make test_hpu DEVICE=hpu-emulated", file=sys.stderr)
    sys.exit(2)
