"""One module or package per format, and their registry."""
