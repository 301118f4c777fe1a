"""Instrumented zarr stores."""

from collections import Counter

from zarr.storage import WrapperStore


class CountingStore(WrapperStore):
    """Counts the reads of each chunk key."""

    reads = Counter()  # noqa: RUF012

    async def get(self, key, prototype, byte_range=None):
        self.reads[key] += key.startswith("c/")
        return await super().get(key, prototype, byte_range)
