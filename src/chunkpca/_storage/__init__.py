"""Local paths and URLs behind one interface: listing, reading, locking and atomic writes."""
