from types import SimpleNamespace

import pytest

from oarlock._dtypes import float64
from oarlock._runtime import cuda_launch, devices
from tests.matrices import FLOATS


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_tiled_kernel_compiles_and_sums_in_its_computing_type(dtype, capability, monkeypatch):
    cuda = devices.cuda()
    from numba import int64

    from oarlock._kernels.gemm import gpu

    device = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    kernel = cuda_launch.compilable(gpu.tiled_kernel(dtype, gpu.TILE))
    ptx, _ = cuda.compile_ptx(kernel, (int64,) * 10, cc=capability)

    assert ".target sm_{}{}".format(*capability) in ptx
    assert "ld.shared" in ptx
    assert ".local" not in ptx
    assert ("fma.rn.f64" if dtype == float64 else "fma.rn.f32") in ptx
    assert (".f64" in ptx) == (dtype == float64)
