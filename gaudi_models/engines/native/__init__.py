"""This package's models as an engine, and the jobs that only they can do."""
