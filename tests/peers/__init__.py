"""Engines that need an environment or a program of their own: `make test_peers`. Plain pytest passes these by."""
