"""The reference is transformers. Nothing in this package runs our layers."""

import contextlib
from collections.abc import Iterator

from gaudi_models.errors import GaudiModelsError, first_line


@contextlib.contextmanager
def blamed_on_the_reference(work: str) -> Iterator[None]:
    """Whatever fails in transformers is no regression of the engine's."""
    try:
        yield
    except GaudiModelsError:
        raise
    except Exception as error:
        raise GaudiModelsError(f"the reference cannot {work}: {first_line(error)}") from error
