"""This package's models, and all that runs them. The suite judges them as one engine among several."""
