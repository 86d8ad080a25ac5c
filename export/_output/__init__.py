"""The files that an export writes."""
