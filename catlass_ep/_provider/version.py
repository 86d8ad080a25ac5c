"""The versions of the package and of what it stores."""

from catlass_ep._provider.plugin import describe

__version__: str = describe()["version"]

# An exported model's metadata holds its format version under this key.
FORMAT_KEY = "catlass_ep.format_version"
FORMAT_VERSION = 5
