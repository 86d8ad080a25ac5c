"""Tiled kernels in Huawei's PyPTO, and their verification without a device."""
