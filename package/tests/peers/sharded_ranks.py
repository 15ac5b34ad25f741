"""What each rank runs for test_sharded.py: ``sharded_ranks.py RANK COUNT``, in a folder they share.

Most checks return tensors from a run on all the ranks, and from one that it must agree with.
"""

import datetime
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import oarlock as ol
import oarlock.torch
from oarlock.optimizer import SGD, AdamW, Lamb, Muon, Prodigy
from tests.optimizer.staged import STAGED, Cumulative, Factored, RowAdagrad

STEPS = 3
#: The steps before a checkpoint, and those after it.
BEFORE, AFTER = range(2), range(2, 4)
CLIP = ol.nn.ClipGradByGlobalNorm(1.0)
#: Shapes and placements: uneven, empty on the last rank, by columns, replicated, and no DTensor.
LAYOUTS = [
    ((5, 3), Shard(0)),
    ((5, 3), Shard(0)),
    ((1, 4), Shard(0)),
    ((3, 5), Shard(1)),
    ((2, 3, 1), Shard(2)),
    ((7,), Shard(0)),
    ((3, 2), Replicate()),
    ((2, 3), None),
]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def normal(shapes, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def placed(tensor, placement):
    if placement is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), line(), [placement], src_data_rank=None)


def stepped(make, placements, spoil=None, dtype=torch.float64, step=lambda each: each.step()):
    """Return the whole weights after some steps, and how many warnings those gave."""
    shapes = [shape for shape, _ in LAYOUTS]
    weights = list(map(torch.nn.Parameter, map(placed, normal(shapes, 0, dtype), placements)))
    optimizer = make(0.125, parameters=weights)
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        for number in range(STEPS):
            gradients = normal(shapes, 100 + number, dtype)
            if spoil is not None and number == 1:
                gradients[spoil].view(-1)[-1] = torch.nan
            for weight, gradient, placement in zip(weights, gradients, placements, strict=True):
                weight.grad = placed(gradient, placement)
            step(optimizer)
    return [*map(whole, weights), torch.tensor(len(caught))]


def beside_whole(cls, spoil=None, dtype=torch.float64, **options):
    placements = [placement for _, placement in LAYOUTS]
    run = partial(stepped, partial(cls, **options), spoil=spoil, dtype=dtype)
    return run(placements), run([None] * len(placements))


def collectives(cls, **options):
    """Return how many collectives each step makes."""
    counts = []

    def counted(optimizer):
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        optimizer.step()
        counts.append(group._get_sequence_number_for_group() - before)

    stepped(partial(cls, **options), [placement for _, placement in LAYOUTS], step=counted)
    return counts


def new_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3), torch.nn.Linear(3, 1)
    return torch.nn.Sequential(*layers).double()


def sharded_model(mesh=None, dtype=torch.float64):
    model = new_model().to(dtype)
    for module in model[0], model:
        fully_shard(module, mesh=mesh or line())
    return model


def own_share():
    return slice(dist.get_rank(), None, dist.get_world_size())


def train(model, optimizer, steps, share):
    """Take steps on a share of each batch, and return the whole weights."""
    dtype = next(model.parameters()).dtype
    for step in steps:
        inputs, targets = (each[share] for each in normal([(8, 4), (8, 1)], step, dtype))
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        model.zero_grad()
    return list(map(whole, model.parameters()))


def fsdp(cls, mesh_shape=None, **options):
    names = "replicate", "shard"
    mesh = mesh_shape and init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    runs = (sharded_model(mesh), own_share()), (new_model(), slice(None))
    return [
        train(model, cls(0.05, parameters=model.parameters(), **options), range(STEPS), share)
        for model, share in runs
    ]


def fsdp_averages(cls, **options):
    """Return the averaged weights, the outputs that they give, and the weights a step later."""
    found = []
    for model, share in (sharded_model(), own_share()), (new_model(), slice(None)):
        optimizer = cls(model.parameters(), 0.05, **options)
        reshard = getattr(model, "reshard", list)
        getattr(optimizer, "train", list)()
        train(model, optimizer, BEFORE, share)
        with optimizer.averaged(), torch.no_grad():
            averages = [*map(whole, model.parameters()), model(*normal([(8, 4)], 9))]
        reshard()
        for switch in "eval", "train":
            getattr(optimizer, switch, list)()
            averages += map(whole, model.parameters())
        found.append(averages + train(model, optimizer, AFTER, share))
    return found


def prodigy(params, lr):
    return oarlock.torch.Prodigy(params, lr, d0=0.1, d_coef=50.0)


def schedule_free(params, lr):
    optimizer = oarlock.torch.ScheduleFreeAdamW(params, lr)
    optimizer.train()
    return optimizer


def other_gradient_placements():
    start, gradient = normal([(5, 3)] * 2, 0)
    weights = [torch.nn.Parameter(placed(start, Shard(0))) for _ in range(3)]
    share = DTensor.from_local(gradient / dist.get_world_size(), line(), [Partial()])
    weights[0].grad, weights[1].grad = share, placed(gradient, Replicate())
    optimizer = SGD(1.0, parameters=weights)
    optimizer.step()
    optimizer.apply_gradients([(weights[2], placed(gradient, Shard(1)))])
    return list(map(whole, weights)), [start - gradient] * 3


def two_groups_of_the_same_ranks():
    meshes = line(), DeviceMesh.from_group(dist.new_group(), "cpu")
    starts = normal([(4, 3), (5,)], 0)
    parts = [
        distribute_tensor(w.clone(), m, [Shard(0)]) for w, m in zip(starts, meshes, strict=True)
    ]
    for weights in parts, starts:
        optimizer = SGD(1.0, parameters=weights, grad_clip=CLIP)
        optimizer.apply_gradients([(weight, 2 * weight) for weight in weights])
    return list(map(whole, parts)), starts


def unscaled_overflow():
    """Return the weights after a step whose gradient overflowed on the last rank alone."""
    (start,) = normal([(4,)], 0)
    weight = torch.nn.Parameter(placed(start, Shard(0)))
    optimizer, scaler = SGD(1.0, parameters=[weight]), ol.amp.GradScaler(init_loss_scaling=4.0)
    factors = placed(torch.tensor([1, 1, 1, torch.inf], dtype=torch.float64), Shard(0))
    scaler.scale((weight * factors).to_local().sum()).backward()
    scaler.unscale_(optimizer)
    weight.grad.to_local().nan_to_num_()  # as clipping by value would hide it
    scaler.step(optimizer)
    return [whole(weight)], [start]


def refusals():
    def message(call):
        try:
            call()
        except (TypeError, ValueError) as error:
            return str(error)
        return "no error"

    ones = torch.ones(4, 2)
    sharded, plain = torch.nn.Parameter(placed(ones, Shard(0))), torch.nn.Parameter(ones.clone())
    by_columns = torch.nn.Parameter(placed(torch.ones(2, 8), Shard(1)))
    summed = DTensor.from_local(ones, line(), [Partial()])
    ragged = DTensor.from_local(ones, line(), [Shard(0)], shape=(5, 2), stride=(2, 1))
    rows = sharded.to_local().detach().to_sparse(1)
    calls = {
        "partial": lambda: SGD(parameters=[summed]),
        "ragged": lambda: SGD(parameters=[ragged]),
        "sparse": lambda: SGD(parameters=[sharded]).apply_gradients([(sharded, rows)]),
        "gradient": lambda: SGD(parameters=[plain]).apply_gradients([(plain, sharded.detach())]),
        "codes": lambda: AdamW(parameters=[by_columns], moment_bits=8).state_of("0")["moment1"],
        "mpi": lambda: ol.distributed.broadcast_parameters([sharded]),
        "lbfgs": lambda: ol.optimizer.LBFGS(parameters=[sharded]).step(lambda: 0.0),
    }
    return {name: message(call) for name, call in calls.items()}


def resumed_ddp(make):
    """Return the weights of a data-parallel run that goes on with a new optimizer half way."""
    model = DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    first, second = make(model.parameters(), lr=0.05), make(model.parameters(), lr=1.0)
    train(model, first, BEFORE, own_share())
    if hasattr(first, "consolidate_state_dict"):
        first.consolidate_state_dict(to=0)
    saved = [first.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    second.load_state_dict(saved[0])
    return train(model, second, AFTER, own_share())


def ddp():
    return resumed_ddp(oarlock.torch.AdamW), resumed_ddp(torch.optim.AdamW)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # importing it warns

    return [
        resumed_ddp(partial(ZeroRedundancyOptimizer, optimizer_class=cls))
        for cls in (oarlock.torch.AdamW, torch.optim.AdamW)
    ]


def factored(parameters, lr):
    """Return an optimizer whose state for each column is the same on all ranks."""
    return ol.interop.TorchOptimizer(Factored(lr, parameters=parameters))


def with_history(parameters, lr):
    return ol.interop.TorchOptimizer(ol.optimizer.ASGD(lr, batch_num=3, parameters=parameters))


def new_optimizer(cls, model):
    matrices_only = cls is oarlock.torch.Muon
    return cls([p for p in model.parameters() if p.ndim == 2 or not matrices_only], lr=0.05)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(cls, path):
    model = sharded_model()
    optimizer = new_optimizer(cls, model)
    train(model, optimizer, BEFORE, own_share())
    checkpoint.save(state_of(model, optimizer), checkpoint_id=path)


def resume(cls, path, model, share):
    optimizer = new_optimizer(cls, model)
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return train(model, optimizer, AFTER, share)


def uninterrupted(cls):
    model = new_model()
    return train(model, new_optimizer(cls, model), [*BEFORE, *AFTER], slice(None))


def checkpoint_path(folder, saver, loader):
    return folder / " to ".join(f"{cls.__module__}.{cls.__name__}" for cls in (saver, loader))


def resumed_fsdp(saver, loader, reference):
    path = checkpoint_path(Path.cwd(), saver, loader)
    save(saver, path)
    return resume(loader, path, sharded_model(), own_share()), uninterrupted(reference)


def resumed_in_bfloat16(**options):
    """Return the weights of a run that resumes from its master weights, and of one that goes on."""
    cls, path = partial(OURS, **options), f"bfloat16 with {len(options)} options"
    models = [sharded_model(dtype=torch.bfloat16) for _ in range(2)]
    optimizer = new_optimizer(cls, models[0])
    train(models[0], optimizer, BEFORE, own_share())
    checkpoint.save(state_of(models[0], optimizer), checkpoint_id=path)
    resumed = resume(cls, path, models[1], own_share())
    return resumed, train(models[0], optimizer, AFTER, own_share())


def resumed_from_whole_tensors():
    options = StateDictOptions(full_state_dict=True)
    first, second = sharded_model(), sharded_model()
    optimizer = new_optimizer(OURS, first)
    train(first, optimizer, BEFORE, own_share())
    weights, state = get_state_dict(first, optimizer, options=options)
    optimizer = new_optimizer(OURS, second)
    set_state_dict(
        second, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )
    return train(second, optimizer, AFTER, own_share()), uninterrupted(THEIRS)


def shown_state(cls):
    """Describe what ``get_state_dict`` shows after some steps, and return the whole tensors."""
    model = sharded_model()
    optimizer = new_optimizer(cls, model)
    train(model, optimizer, BEFORE, own_share())
    entries = state_of(model, optimizer)["optimizer"]["state"]
    values = {(name, key): v for name, entry in entries.items() for key, v in entry.items()}
    placements = {key: str(getattr(value, "placements", None)) for key, value in values.items()}
    return placements, {key: whole(value) for key, value in values.items()}


OURS, THEIRS = oarlock.torch.AdamW, torch.optim.AdamW
#: Each returns two lists of tensors that must agree.
PAIRS = {
    **{cls.__name__: partial(beside_whole, cls, grad_clip=CLIP) for cls in [*STAGED, AdamW, Lamb]},
    "Muon": partial(beside_whole, Muon),
    "Prodigy": partial(beside_whole, Prodigy, d0=0.1, d_coef=50.0),
    "fsdp EMA": partial(fsdp_averages, OURS, ema_decay=0.5),
    "fsdp schedule-free": partial(fsdp_averages, oarlock.torch.ScheduleFreeAdamW),
    "clip by norm": partial(beside_whole, SGD, grad_clip=ol.nn.ClipGradByNorm(0.5)),
    "complex": partial(beside_whole, Lamb, dtype=torch.complex128, grad_clip=CLIP),
    "skip": partial(beside_whole, AdamW, spoil=0, grad_clip=CLIP),
    "hold for a row": partial(beside_whole, RowAdagrad, spoil=0),
    "hold for a column": partial(beside_whole, Factored, spoil=3),
    "hold for a transform": partial(beside_whole, Cumulative, spoil=0),
    "hold for a norm": partial(beside_whole, Lamb, spoil=0),
    "gradient placements": other_gradient_placements,
    "two groups": two_groups_of_the_same_ranks,
    "overflow": unscaled_overflow,
    "fsdp Lamb": partial(fsdp, Lamb, grad_clip=CLIP),
    "fsdp Muon": partial(fsdp, Muon, grad_clip=CLIP),
    "fsdp Factored": partial(fsdp, Factored),
    "mesh 1 by 2": partial(fsdp, Lamb, (1, 2), grad_clip=CLIP),
    "mesh 2 by 1": partial(fsdp, Lamb, (2, 1), grad_clip=CLIP),
    "ddp": ddp,
    "zero": zero,
    "checkpoint": partial(resumed_fsdp, OURS, OURS, THEIRS),
    "checkpoint for torch": partial(resumed_fsdp, OURS, THEIRS, THEIRS),
    "checkpoint from torch": partial(resumed_fsdp, THEIRS, OURS, THEIRS),
    "checkpoint of Lamb": partial(resumed_fsdp, *[oarlock.torch.Lamb] * 3),
    "checkpoint of Muon": partial(resumed_fsdp, *[oarlock.torch.Muon] * 3),
    "checkpoint of Adafactor": partial(resumed_fsdp, *[oarlock.torch.Adafactor] * 3),
    "checkpoint of Prodigy": partial(resumed_fsdp, *[prodigy] * 3),
    "checkpoint of schedule-free": partial(resumed_fsdp, *[schedule_free] * 3),
    "checkpoint of rows and columns": partial(resumed_fsdp, *[factored] * 3),
    "checkpoint of a history": partial(resumed_fsdp, *[with_history] * 3),
    "checkpoint of master weights": resumed_in_bfloat16,
    "checkpoint of the smallest state": partial(
        resumed_in_bfloat16, master_bits=24, moment_bits=8, ema_decay=0.5
    ),
    "checkpoint of whole tensors": resumed_from_whole_tensors,
}
OTHERS = {
    "state": lambda: [shown_state(OURS), shown_state(THEIRS)],
    "refusals": refusals,
    "collectives": lambda: [collectives(AdamW), collectives(Lamb, grad_clip=CLIP)],
}


def main(rank, count, checks):
    torch.set_num_threads(1)
    store = dist.FileStore("store", count)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
    results = {name: check() for name, check in checks.items()}
    torch.save(results, f"rank{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), PAIRS | OTHERS)
