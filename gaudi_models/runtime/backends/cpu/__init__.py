"""The CPU: torch's libraries, and under graphs a few kernels of our own."""
