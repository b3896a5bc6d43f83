"""A Gaudi host as seen from outside a card: its cards, their locks, the execution mode and known quirks.

Only the standard library is imported here, so all of it works before torch is imported, or installed.
"""
