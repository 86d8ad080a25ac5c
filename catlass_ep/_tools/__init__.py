"""What users do with a model besides a plain call: batch jobs, chat, explain, compare and tune."""
