"""`make test_hpu` asks this first, so that a host that lacks a card fails before anything is installed."""

import argparse
import sys

from gaudi_models.devices.cards import require_cards, too_few_cards
from gaudi_models.errors import DeviceError

parser = argparse.ArgumentParser(description="List the host's cards.")
parser.add_argument("--cards", type=int, default=1, metavar="N", help="fail if there are fewer")
expected = parser.parse_args().cards
try:
    cards = require_cards()
    print("Cards:", ", ".join(map(str, cards)))
    if len(cards) < expected:
        raise too_few_cards(expected, len(cards))
except DeviceError as error:
    print(f"error: {error}\nTo run the same tests with no card: make test_hpu DEVICE=hpu-emulated", file=sys.stderr)
    sys.exit(2)
