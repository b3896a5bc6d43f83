"""References that took long to compute, kept between runs under a digest of all that went into them."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from gaudi_models.devices.processor import processor_name
from gaudi_models.errors import GaudiModelsError
from gaudi_models.inputs.checkpoint import Checkpoint
from gaudi_models.inputs.hub import cache_folder
from gaudi_models.suite.store.folder import Baseline, BaselineStore

_WORTH_CACHING = 10**7  # weights
_KEPT_SECONDS = 30 * 24 * 3600  # since an entry was last used
_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("torch", "transformers", "tokenizers", "jinja2", "peft", "accelerate", "numpy")


def is_worth_caching(checkpoint: Checkpoint) -> bool:
    """No fingerprint covers a checkpoint's own code."""
    return not checkpoint.trusts_code and checkpoint.architecture.weight_count > _WORTH_CACHING


def cached(kind: type[Baseline], checkpoint: Checkpoint, asked: object, record: Callable[[], Baseline]) -> Baseline:
    """`asked` tells apart one checkpoint's references. A cache that is damaged or read-only costs only time."""
    store = BaselineStore(cache_folder() / "references")
    name = hashlib.sha256(repr((checkpoint.fingerprint(), asked, _software())).encode()).hexdigest()[:32]
    with contextlib.suppress(GaudiModelsError, OSError):
        if found := store.read(kind, name):
            with contextlib.suppress(OSError):
                store.path(kind, name).touch()
            return found
    baseline = record()
    with contextlib.suppress(GaudiModelsError, OSError):
        for path in store.folder.glob("*/*.json"):
            if path.stem == name or time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
        store.write(name, baseline)
    return baseline


@functools.cache
def _software() -> object:
    """Any change to this package's source starts anew, so no one has to know which files the reference reads."""
    source = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        source.update(path.read_bytes())
    versions = [each.version for name in _LIBRARIES for each in metadata.distributions(name=name)]
    return source.hexdigest(), versions, processor_name()
