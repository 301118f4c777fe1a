"""One case per file format: how to write it, read it bare, and ask for a fit."""
