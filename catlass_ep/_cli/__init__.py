"""The commands."""

import os

# onnxruntime reads this once, as it is imported. Child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
