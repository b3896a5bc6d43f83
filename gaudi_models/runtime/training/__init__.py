"""Losses, and running one batch's tokens on several ranks."""
