"""What the suite can judge, and the records in which an engine answers. The names here are public."""

from gaudi_models.base.options import RunOptions
from gaudi_models.base.request import Request, Sampling
from gaudi_models.engines.protocol import (
    CannotError,
    Engine,
    EngineChoice,
    GeneratedRow,
    Pace,
    ScoredRow,
    ScoreRequest,
    Setup,
)

__all__ = [
    "CannotError",
    "Engine",
    "EngineChoice",
    "GeneratedRow",
    "Pace",
    "Request",
    "RunOptions",
    "Sampling",
    "ScoreRequest",
    "ScoredRow",
    "Setup",
]
