"""A run as a record, and that record as JUnit, Markdown and a page."""
