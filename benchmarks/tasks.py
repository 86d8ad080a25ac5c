"""Prompts whose answers a draft or look-up has to guess."""

from pydoc_data.topics import topics

MIX = {
    "chat": "I have a free weekend and feel a bit tired of the city. What would you suggest that I do?",
    "explanation": "Explain how vaccines train the immune system, and why some need booster doses.",
    "code": "Write a Python class for an LRU cache with get and put methods, and show how to use it.",
}
STORY = "Write a short story about a lighthouse keeper who finds a message in a bottle."
QUOTING = "Repeat the following text exactly, word for word.\n\n" + " ".join(
    topics["execmodel"].split()[4:130]
)
