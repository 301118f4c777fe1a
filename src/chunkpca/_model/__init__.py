"""The fitted model: creating, applying, exporting and serializing it."""
