"""Finding the first operation at which an engine departs from the reference."""
