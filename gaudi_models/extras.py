"""The heavy libraries that only some users need, by the extra that installs them."""

from importlib.util import find_spec

from gaudi_models.errors import UnavailableError

EXTRAS = {"deepspeed": ("deepspeed",), "eval": ("lm_eval", "datasets"), "peft": ("peft",), "segment": ("PIL",)}


def require_extra(extra: str, needed_by: str) -> None:
    if not all(map(find_spec, EXTRAS[extra])):
        raise UnavailableError(f"{needed_by} needs the extra {extra}; in the checkout, run: pip install '.[{extra}]'")
