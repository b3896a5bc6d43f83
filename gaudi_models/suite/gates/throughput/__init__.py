"""The throughput gate holds a case to the speed that was recorded for it."""
