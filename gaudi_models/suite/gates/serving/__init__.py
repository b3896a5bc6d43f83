"""Gate 1 for a server: its traffic, and the verdict on what it answered."""
