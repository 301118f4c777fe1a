"""The types that all layers share: datasets, schemas, blocks, operators and writers."""
