"""Delimited text files, in the dialects that spreadsheets and other tools write."""
