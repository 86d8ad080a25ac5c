"""Seeded fuzzers for all that we parse or trust. Each trial must end in a result or in a proper error."""
