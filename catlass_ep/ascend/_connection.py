"""Makes ``backend=ascend`` known to sessions and to the engine."""

from catlass_ep._engine.runners import DeviceBinder, Runner


def connect_ascend() -> None:
    # Imported here, since torch must be loaded with care, and only when it is needed.
    from catlass_ep.ascend._emulation import import_torch

    import_torch()
    from catlass_ep.ascend._outbound import connect

    connect()


def resident_binder(runner: Runner) -> DeviceBinder | None:
    from catlass_ep.ascend._outbound.resident import binder_for

    return binder_for(runner)
