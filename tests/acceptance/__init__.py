"""The library's acceptance cases, which follow the examples and tests of CATLASS, pyasc and PyPTO."""
