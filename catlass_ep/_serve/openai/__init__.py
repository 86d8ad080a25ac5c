"""The shapes of OpenAI's API: its bodies, replies and errors."""
