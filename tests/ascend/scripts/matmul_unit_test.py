"""A unit test as torch_npu's users write them. It knows nothing of catlass_ep."""

import torch
import torch_catlass
import torch_npu
from torch_npu.testing.testcase import TestCase, run_tests


class MatmulTest(TestCase):
    def test_basic_matmul(self):
        a = torch.rand(64, 96, device="npu", dtype=torch.float16)
        b = torch.rand(96, 32).half().npu()
        result = torch_catlass.basic_matmul(a, b, "float16")
        self.assertEqual(result.device, torch.device("npu:0"))
        self.assertRtolEqual(result, torch.mm(a, b))

    def test_a_wrong_result_is_caught(self):
        x = torch.ones(8, 8).to("npu:0")
        with self.assertRaises(AssertionError):
            self.assertRtolEqual(x, x + 0.01)

    def test_swiglu(self):
        x = torch.randn(4, 16).npu()
        gate, up = x.cpu().chunk(2, -1)
        self.assertRtolEqual(torch_npu.npu_swiglu(x).cpu().numpy(), (gate * gate.sigmoid() * up).numpy())


if __name__ == "__main__":
    torch.npu.set_device(0)
    run_tests()
