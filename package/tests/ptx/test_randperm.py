from types import SimpleNamespace

import pytest

from oarlock._runtime import cuda_launch, devices


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_the_shuffle_compiles_to_integer_arithmetic_in_registers(capability, monkeypatch):
    cuda = devices.cuda()
    from numba import int64

    device = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    from oarlock._kernels.random import shuffle_gpu

    ptx, _ = cuda.compile_ptx(cuda_launch.compilable(shuffle_gpu.fill), (int64,) * 8, cc=capability)

    assert ".target sm_{}{}".format(*capability) in ptx
    assert "st.global" in ptx
    assert "mul.lo.s32" in ptx
    assert ".local" not in ptx
    assert ".f64" not in ptx
