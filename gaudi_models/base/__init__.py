"""Files, records, limits, options, requests and buckets. Nothing here knows of a model or a device."""
