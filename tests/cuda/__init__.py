"""backend=cuda. `on_fake.py` needs no GPU; the other `on_` files fail without one."""
