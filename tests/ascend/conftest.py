import pytest

import catlass_ep


@pytest.fixture(scope="session", autouse=True)
def torch_npu():
    catlass_ep.ascend.emulate()
    import torch_npu

    return torch_npu
