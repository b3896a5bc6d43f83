"""The parts of a decoder. Their attribute names are the checkpoint's, so loading is a straight copy."""
