"""Records in: slices, decoding, dead letters and the schema registry."""
