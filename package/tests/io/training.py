"""A small training run, and a program that finishes one from each checkpoint that it is given."""

import sys

import numpy as np

import oarlock as ol

EPOCHS = 3


def run(checkpoint=None):
    """Yield the whole state after each batch."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 4)).astype(np.float32), rng.normal(size=30).astype(np.float32)
    w = np.zeros(4, np.float32)
    scheduler = ol.optimizer.lr.CosineAnnealingDecay(0.1, T_max=EPOCHS)
    opt = ol.optimizer.AdamW(scheduler, parameters={"w": w}, amsgrad=True)
    # It has no seed, so only the checkpoint can tell a new process the order.
    batches = ol.io.BatchSampler(sampler=ol.io.SubsetRandomSampler(range(3, 30)), batch_size=8)
    if checkpoint is not None:
        w[...] = checkpoint["w"]
        opt.set_state_dict(checkpoint["optimizer"])
        batches.set_state_dict(checkpoint["batches"])

    def state():
        return {"w": w.copy(), "optimizer": opt.state_dict(), "batches": batches.state_dict()}

    for _ in range(batches.state_dict()["epoch"], EPOCHS):
        yield state()
        for batch in batches.arrays():
            error = (x[batch] * w).sum(1) - y[batch]
            opt.apply_gradients([(w, (x[batch] * error[:, None]).mean(0))])
            yield state()
        scheduler.step()
    yield state()


if __name__ == "__main__":
    for path in sys.argv[1:]:
        *_, last = run(ol.load(path))
        print(last["w"].tobytes().hex())
