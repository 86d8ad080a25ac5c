"""Makes ``backend=ascend`` known to sessions."""


def connect_ascend() -> None:
    # Imported here, since torch must be loaded with care, and only when it is needed.
    from catlass_ep.ascend._emulation import import_torch

    import_torch()
    from catlass_ep.ascend._outbound import connect

    connect()
