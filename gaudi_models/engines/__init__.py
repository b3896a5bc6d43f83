"""What the suite can judge, and the records in which an engine answers. The names here are public."""

from gaudi_models.engines.protocol import Engine, GeneratedRow, Setup
from gaudi_models.options import RunOptions
from gaudi_models.request import Request, Sampling

__all__ = ["Engine", "GeneratedRow", "Request", "RunOptions", "Sampling", "Setup"]
