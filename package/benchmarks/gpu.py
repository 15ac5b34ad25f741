"""Time Oarlock on a GPU from a bare checkout: ``python package/benchmarks/gpu.py [options]``.

It is ``python -m benchmarks gpu``. Its peers are PyTorch, JAX and optax, built for CUDA.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from benchmarks.__main__ import main
    from oarlock._runtime import devices

    if devices.simulated():
        sys.exit("the simulator's speed says nothing of a GPU's; unset NUMBA_ENABLE_CUDASIM")
    try:
        devices.resolve("gpu")
    except RuntimeError as error:
        sys.exit(str(error))
    sys.argv.insert(1, "gpu")
    sys.exit(main())
