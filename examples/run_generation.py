"""`gaudi-models generate` as a script, for the deepspeed and torchrun launchers."""

import sys

from gaudi_models.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
