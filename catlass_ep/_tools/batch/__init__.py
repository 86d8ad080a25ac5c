"""A job that answers a file of prompts."""
