"""The entry point of `python -m chunkpca`."""

from chunkpca.cli import main

main()
