"""What each rank runs for test_distributed.py: ``ranks.py mpi|torch FOLDER``."""

import sys
from pathlib import Path

import numpy as np

import oarlock as ol

STEPS = 10


def data(step):
    """Return the joined batch of a step: tokens and targets."""
    random = np.random.default_rng(step)
    return random.integers(12, size=8), random.standard_normal((8, 1))


def train_oarlock(seed, share, together):
    ol.seed(seed)
    random = np.random.default_rng(seed)
    table, head = ol.nn.Embedding(12, 4, sparse=True), ol.nn.Linear(4, 1)
    model = ol.nn.Sequential(table, ol.nn.ReLU(), head)
    for parameter in model.parameters():
        parameter.set_value(random.standard_normal(parameter.shape))
    if together:
        ol.distributed.broadcast_parameters(model.named_parameters())
    clip = ol.nn.ClipGradByGlobalNorm(1.0)
    optimizer = ol.optimizer.AdamW(0.05, parameters=model.parameters(), grad_clip=clip)
    for step in range(STEPS):
        tokens, targets = (part[share] for part in data(step))
        scores = model(ol.to_tensor(tokens))
        ol.nn.functional.mse_loss(scores, ol.to_tensor(targets, "float32")).backward()
        if together:
            ol.distributed.average_gradients(model.parameters(), weight=len(tokens))
        optimizer.step()
        optimizer.clear_grad()
    return [parameter.numpy() for parameter in model.parameters()]


def train_torch(seed, share, together):
    import torch

    torch.manual_seed(seed)
    layers = torch.nn.Embedding(12, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(*layers).double()
    if together:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = ol.optimizer.AdamW(0.05, parameters=model.parameters())
    for step in range(STEPS):
        tokens, targets = (torch.tensor(part[share]) for part in data(step))
        torch.nn.functional.mse_loss(model(tokens), targets).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=step % 2)
    return [parameter.detach().numpy() for parameter in model.parameters()]


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def corner_cases(rank):
    average, broadcast = ol.distributed.average_gradients, ol.distributed.broadcast_parameters
    ol.distributed._MESSAGE_BYTES = 64  # so that buffers take several messages
    base = np.full((4, 6), rank + 1.0)
    others = [np.full(50, rank, ol.bfloat16), np.full((), rank, "f"), np.ones((0, 2), "f")]
    broadcast([base[:, ::2], *others], root=1)

    w, half = np.zeros((3, 7), "f"), np.zeros(2, "e")
    rows = ol.SparseRows([rank, 2], np.full((2, 7), 2.0))
    gradient = np.full((7, 3), rank + 1.0).T
    gradients = {
        "dense": (w, gradient),
        "one rank": (w.copy(), gradient if rank else None),
        "no rank": (w.copy(), None),
        "sparse": (w.copy(), rows),
        "mixed": (w.copy(), rows if rank else gradient),
        "half": (half, np.full(2, 60000, "e")),
    }
    means = dict(zip(gradients, (mean for _, mean in average(gradients.values())), strict=True))
    means["sparse"] = means["sparse"].to_dense(3)
    errors = {
        "shapes": error_of(broadcast, [np.zeros(2 + rank)]),
        "calls": error_of(average, [(w, w)]) if rank else error_of(broadcast, [w]),
        "gradient": error_of(average, [(w, np.zeros(5) if rank else w)]),
        "weights": error_of(average, [(w, w)], weight=0),
    }
    empty_batch = average([(w, w + (np.nan if rank else 3))], weight=1 - rank)[0][1]
    kept = {"base": base, "others": others, "gradient": gradient, "empty batch": empty_batch}
    return {"means": means, "errors": errors, **kept}


def main(engine, folder):
    if engine == "mpi":
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
        weights = train_oarlock(rank, [slice(5), slice(5, 8)][rank], together=True)
        result = {"weights": weights, **corner_cases(rank)}
    else:
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        result = {"weights": train_torch(rank, slice(rank, None, 2), together=True)}
        torch.distributed.destroy_process_group()
    ol.save(result, Path(folder, f"rank{rank}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
