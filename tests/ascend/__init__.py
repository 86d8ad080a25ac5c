"""`make test-ascend` runs these on Huawei's wheels. The test_ files also run on our stand-in."""
