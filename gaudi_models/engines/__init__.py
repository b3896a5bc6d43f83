"""What the suite can judge, and the records in which an engine answers."""
