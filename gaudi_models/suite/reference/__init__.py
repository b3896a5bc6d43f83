"""The reference is transformers. Nothing in this package runs our layers."""
