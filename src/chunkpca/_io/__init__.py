"""Opening, aligning and concatenating inputs, and validating outputs."""
