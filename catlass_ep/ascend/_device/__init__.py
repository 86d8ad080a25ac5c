"""An emulated ``npu`` device: torch's spare device type, with its tensors in the host's memory."""

from types import ModuleType

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from catlass_ep.ascend._device import autocast, runtime, tensor

_BEFORE_TORCHS_OWN = 5


def install() -> tuple[ModuleType, list[torch.library.Library]]:
    """Returns ``torch.npu``, and the libraries that hold the device's kernels."""
    _setup_privateuseone_for_python_backend(rename="npu", backend_module=runtime)
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, tensor.LoadedStorage.restored)
    # A real device's pinned memory only speeds up copies.
    torch.Tensor.pin_memory = torch.Tensor.clone  # type: ignore[method-assign, assignment]
    return runtime, [tensor.factories(), *autocast.libraries()]
