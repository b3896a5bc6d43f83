"""From a red case to its cause: trace, shrink, locate, report."""
