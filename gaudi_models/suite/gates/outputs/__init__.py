"""The outputs gate holds each step of each generated row to the reference."""
