"""An emulated Gaudi: a strict `habana_frameworks` that computes on the CPU.

It follows the bridge's published source and tests, and refuses what they leave open. It has not been compared
with a card; the contract tests in tests/hpu do that on the first host that has one.
"""

import sys

from gaudi_models.errors import DeviceError
from gaudi_models.runtime.emulator.card import CARD
from gaudi_models.runtime.emulator.modules import PackageFinder


def install(card: str, release: str, guest: bool = False) -> None:
    """From here on, `import habana_frameworks.torch` gives the emulator, in the mode of PT_HPU_LAZY_MODE.

    A later call swaps the card and forgets what was compiled, as a new process would. The mode stays.
    A `guest` is another project's code, which is let off the rules that are only our precautions.
    """
    if not any(isinstance(finder, PackageFinder) for finder in sys.meta_path):
        if "habana_frameworks" in sys.modules:
            raise DeviceError("the real habana_frameworks is loaded; to emulate on this host, set PT_HPU_AUTOLOAD=0")
        sys.meta_path.insert(0, PackageFinder())
    CARD.insert(card, release)
    CARD.guest = guest
