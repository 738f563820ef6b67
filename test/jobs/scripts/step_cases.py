"""Ways to train in one process. Prints what each has counted, and all that it could notice."""

import itertools
import json
import signal
import sys
import threading
import time
import traceback
import types
from collections import Counter

import torch
from torch.utils.data import DataLoader

from trainlaunch.probe import steps

CASES = {}
X = torch.ones(2, 4)
graphs = []
# Signals that are to come in the middle of the next hook.
signals = []
clock = types.SimpleNamespace(ahead=0)
steps.now = lambda: time.monotonic() + clock.ahead


def case(count, basis="optimizer", **others):
    expected = ({basis: count} if count else {}) | others
    return lambda train: CASES.update({train.__name__: (train, expected)})


def compiled_case(updates, *earlier, **others):
    """From torch 2.14, the hooks run outside a compiled step, and so every update is counted."""
    return case(updates) if torch.__version__ >= "2.14" else case(*earlier, **others)


def compiled(function, **options):
    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    return torch.compile(function, backend=backend, **options)


def raise_signals():
    while signals:
        signal.raise_signal(signals.pop())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def update(net, *optimizers):
    net(X).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        clock.ahead += 1
        return X


class Sign(torch.optim.Optimizer):
    """Unlike torch's own, it compiles to one graph."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad.sign() / 100


# These come first, as no optimizer may exist yet.
@case(12, "batches")
def no_optimizer(net):
    for batch in DataLoader([X] * 12):
        net.weight.data -= torch.autograd.grad(net(batch).sum(), net.weight)[0] / 100


@case(0)
def inference(net):
    with torch.no_grad():
        for batch in DataLoader([X] * 12):
            net(batch)


@case(5)
def accumulation(net):
    optimizer = sgd(net.parameters())
    for index, batch in enumerate(DataLoader([X] * 20)):
        net(batch).sum().backward()
        if index % 4 == 3:
            optimizer.step()


@case(7)
def two_optimizers(net):
    optimizers = sgd([net.weight]), sgd([net.bias])
    for _ in range(7):
        update(net, *optimizers)


@case(7)
def adversaries(net):
    critic = torch.nn.Linear(4, 1)
    optimizers = sgd(critic.parameters()), sgd(net.parameters())
    for _ in range(7):
        for optimizer in optimizers:
            update(torch.nn.Sequential(net, critic), optimizer)


@case(6)
def one_call_for_each_group(net):
    optimizer = sgd([{"params": [net.weight]}, {"params": [net.bias]}])
    groups = optimizer.param_groups
    for _ in range(6):
        net(X).sum().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()


@case(6)
def in_backward(net):
    for parameter in net.parameters():
        optimizer = sgd([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
    for _ in range(6):
        update(net)


@case(6)
def nested(net):
    inner = sgd(net.parameters())
    outer = type("Outer", (Sign,), {"step": lambda self: inner.step()})(net.parameters())
    for _ in range(6):
        update(net, outer)


@case(6)
def subclass(net):
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    optimizer = Logged(net.parameters(), lr=0.01)
    for _ in range(6):
        update(net, optimizer)


@case(3)
def closure(net):
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=4)
    for _ in range(3):
        optimizer.step(lambda: update(net) or net(X).square().sum())


@case(12)
def folds(net):
    nets = [net, torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    for each in nets:
        optimizer = sgd(each.parameters())
        for _ in range(4):
            update(each, optimizer)


@case(8)
def a_new_optimizer_each_time(net):
    for _ in range(8):
        update(net, sgd(net.parameters()))


@case(4)
def a_step_that_raises(net):
    optimizer = sgd(net.parameters())
    for _ in range(4):
        try:
            optimizer.step(lambda: 1 / 0)
        except ZeroDivisionError:
            update(net, optimizer)


@case(4)
def overflow(net):
    optimizer, scaler = sgd(net.parameters()), torch.amp.GradScaler("cpu")
    for factor in (1, 1, float("inf"), 1, 1):
        optimizer.zero_grad()
        scaler.scale(net(X).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()


# A compiled optimizer runs no hook, so only its batches can be counted.
@compiled_case(12, 0)
def compiled_step(net):
    step = compiled(torch.optim.Adam(net.parameters()).step)
    for _ in range(12):
        update(net)
        step()


@compiled_case(12, 0)
def compiled_whole(net):
    optimizer = sgd(net.parameters())
    train = compiled(lambda: update(net, optimizer) or net(X) * 2)
    for _ in range(12):
        train()


@case(0)
def compiled_to_one_graph(net):
    optimizer = Sign(net.parameters())
    step = compiled(lambda: optimizer.step() or net.bias * 2, fullgraph=True)
    for _ in range(12):
        update(net)
        step()


@compiled_case(12, 0)
def compiled_adversaries(net):
    optimizers = torch.optim.Adam([net.weight]), torch.optim.Adam([net.bias])
    step = compiled(lambda: (optimizers[0].step(), optimizers[1].step()))
    for _ in range(12):
        update(net)
        step()


@compiled_case(12, 12, "batches")
def compiled_step_with_a_loader(net):
    step = compiled(torch.optim.Adam(net.parameters()).step)
    for _ in DataLoader([X] * 12):
        update(net)
        step()


@compiled_case(20, 4, batches=16)
def compiled_later(net):
    optimizer = sgd(net.parameters())
    updates = [optimizer.step] * 4 + [compiled(optimizer.step)] * 16
    for _, step in zip(DataLoader([X] * 20), updates, strict=True):
        update(net)
        step()


@case(12)
def compiled_with_its_loader(net):
    optimizer, batches = sgd(net.parameters()), iter(DataLoader([X] * 12))
    forward = compiled(lambda: net(next(batches)).sum())
    for _ in range(12):
        forward().backward()
        optimizer.step()


@case(2)
def interrupted_by_a_handler_that_raises(net):
    def time_out(*_):
        raise TimeoutError

    optimizer = sgd(net.parameters())
    signal.signal(signal.SIGUSR1, time_out)
    signals.append(signal.SIGUSR1)
    try:
        update(net, optimizer)
        raise_signals()
    except TimeoutError:
        optimizer.zero_grad()
        update(net, optimizer)
        return "caught"


@case(0)
def compiled_with_side_effects_forbidden(net):
    optimizer, config = Sign(net.parameters()), torch._dynamo.config
    update(net)
    compiled(net)(X)
    option = "side_effect_replay_policy"  # Older releases lack it.
    with config.patch({option: "error"} if hasattr(config, option) else {}):
        compiled(lambda: optimizer.step(), fullgraph=True)()


@case(12)
def evaluation_of_any_shape_is_no_input(net):
    optimizer, training = sgd(net.parameters()), DataLoader(Slow())
    others = {1: DataLoader(training.dataset, 6), 3: training, 7: DataLoader(Slow(), 6)}
    for index, _ in enumerate(itertools.chain(training, training)):
        update(net, optimizer)
        list(others.get(index, ()))


@case(12)
def evaluation_is_no_input(net):
    optimizer, training, validation = sgd(net.parameters()), Slow(), Slow()
    for _ in range(2):
        for _ in DataLoader(training):
            update(net, optimizer)
        for batch in DataLoader(validation):
            with torch.no_grad():
                net(batch)


@case(4)
def the_end_of_a_pass_is_input(net):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from (X, X)
            clock.ahead += 5

    optimizer = sgd(net.parameters())
    for _ in range(2):
        for _ in DataLoader(Stream()):
            update(net, optimizer)


@case(3)
def prefetching_is_no_input(net):
    optimizer = sgd(net.parameters())
    for _ in range(3):
        ahead = threading.Thread(target=list, args=(DataLoader(Slow()),))
        ahead.start()
        ahead.join()
        update(net, optimizer)


@case(0)
def a_loader_that_raises(net):
    try:
        next(iter(DataLoader([X], collate_fn=lambda _: 1 / 0)))
    except ZeroDivisionError as error:
        # Python 3.10 puts the frame back.
        frames = traceback.extract_tb(error.__traceback__)
        return [f.name for f in frames if sys.version_info >= (3, 11) or f.name != "timed"]


def saved_at(step, optimizer):
    """As if from a checkpoint of that step."""
    parameters = optimizer.param_groups[0]["params"]
    moments = [
        {"exp_avg": torch.ones_like(p), "exp_avg_sq": torch.ones_like(p)} for p in parameters
    ]
    state = {n: {"step": torch.tensor(float(step)), **it} for n, it in enumerate(moments)}
    return optimizer.state_dict() | {"state": state}


def resumed(step, parameters):
    optimizer = torch.optim.AdamW(parameters)
    optimizer.load_state_dict(saved_at(step, optimizer))
    return optimizer


def train_for(steps, net, *optimizers):
    for _ in range(steps):
        update(net, *optimizers)


@case(5)
def from_0_to_5_afresh(net):
    train_for(5, net, torch.optim.Adam(net.parameters()))


@case(1)
def from_400_to_401_resumed(net):
    train_for(1, net, resumed(400, net.parameters()))


@case(5)
def sgd_has_no_number(net):
    train_for(5, net, sgd(net.parameters()))


@case(6)
def from_400_to_405_by_distributed_checkpointing(net):
    from torch.distributed.checkpoint import state_dict

    optimizer = torch.optim.AdamW(net.parameters())
    loaded = state_dict.get_optimizer_state_dict(net, optimizer)  # It makes a step of its own.
    loaded["state"] = {k: v | {"step": torch.tensor(400.0)} for k, v in loaded["state"].items()}
    state_dict.set_optimizer_state_dict(net, optimizer, loaded)
    train_for(5, net, optimizer)


@case(5)
def from_400_to_405_beside_an_optimizer_with_no_number(net):
    train_for(5, net, sgd([net.weight]), resumed(400, [net.bias]))


@case(8)
def from_400_to_3_with_a_new_optimizer(net):
    train_for(5, net, resumed(400, net.parameters()))
    train_for(3, net, torch.optim.Adam(net.parameters()))


@case(8)
def from_400_to_3_with_a_state_that_was_cleared(net):
    """To us, this looks like a new optimizer that has come to the address of a freed one."""
    optimizer = resumed(400, net.parameters())
    train_for(5, net, optimizer)
    optimizer.state.clear()
    train_for(3, net, optimizer)


@case(8)
def from_400_to_203_after_two_loads(net):
    optimizer = resumed(400, net.parameters())
    train_for(5, net, optimizer)
    for saved in [resumed(step, net.parameters()).state_dict() for step in (300, 200)]:
        optimizer.load_state_dict(saved)
    train_for(3, net, optimizer)


@case(8)
def from_400_to_203_after_a_load_in_place(net):
    """This is how distributed checkpointing goes back to an earlier step."""
    optimizer = resumed(400, net.parameters())
    train_for(5, net, optimizer)
    saved = optimizer.state_dict()
    for state in saved["state"].values():
        state["step"].fill_(200)
    optimizer.load_state_dict(saved)
    train_for(3, net, optimizer)


@case(4)
def from_70_to_74_with_a_number_for_each_group(net):
    class Fused(Sign):
        def step(self):
            self.param_groups[0]["step"] += 1

    optimizer = Fused(net.parameters())
    optimizer.param_groups[0]["step"] = 70
    train_for(4, net, optimizer)


class Probe:
    def __init__(self):
        self.meter, self.counted, self.waited, self.news = self, Counter(), 0, {}
        self.number = None

    def step(self, basis, waited, has_evaluated, number):
        self.counted[basis] += 1
        self.number = number
        self.waited += waited
        raise_signals()

    def tell(self, **news):
        self.news |= news

    def note_batch(self):
        pass


hooks = steps.Steps(torch, lambda: probe, looks_for_nan=True) if sys.argv[1:] else None
results = {}
for name, (train, expected) in CASES.items():
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 4)
    graphs.clear()
    probe = Probe()
    results[name] = {"expected": expected, "result": train(net), "graphs": list(graphs)}
    results[name] |= {"weights": net.weight.tolist(), "random": torch.rand(1).item()}
    if hooks:
        results[name] |= {"counted": probe.counted, "waited": probe.waited, "news": probe.news}
        results[name] |= {"range": probe.number and probe.number.report(0, is_last=True)[:2]}
        hooks._reset()
print(json.dumps(results))
