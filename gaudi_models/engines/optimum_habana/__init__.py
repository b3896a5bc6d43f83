"""The released optimum-habana, through its own `generate` and flags."""

from gaudi_models.engines.optimum_habana.engine import OptimumHabanaEngine

__all__ = ["OptimumHabanaEngine"]
