"""The contract tests: what we assume of a Gaudi. They ship with the package, since a night starts with them."""
