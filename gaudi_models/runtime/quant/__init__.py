"""FP8 and GPTQ: passes that put quantised modules in the place of a decoder's own, while it loads."""
