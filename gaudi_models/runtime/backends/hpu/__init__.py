"""Intel Gaudi. No other part of the package imports Habana's."""
