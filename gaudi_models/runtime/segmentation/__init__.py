"""CLIPSeg: transformers' own model, under our backends and graphs."""

DEFAULT_MODEL = "CIDAS/clipseg-rd64-refined"
