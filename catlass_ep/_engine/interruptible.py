"""Lets Ctrl-C stop a long run of a session."""

import threading
from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort


def run_interruptibly(session: ort.InferenceSession, binding: ort.IOBinding) -> None:
    """Python handles a signal only in its main thread and outside native code, so another thread runs."""
    if threading.current_thread() is not threading.main_thread():
        session.run_with_iobinding(binding)
        return
    options = ort.RunOptions()
    with ThreadPoolExecutor(1) as worker:
        try:
            worker.submit(session.run_with_iobinding, binding, options).result()
        finally:
            # onnxruntime looks at this between nodes.
            options.terminate = True
