import warnings

import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Paddle warns at import where ccache is not installed
    import paddle  # noqa: F401

torch.set_num_threads(1)  # the models are tiny, and spinning threads slow a busy machine
