"""Finding and locking cards, choosing a Gaudi's execution mode, and starting ranks. Nothing here opens a device.

The cards, locks and modes need only the standard library, so they work before torch is imported, or installed.
"""
