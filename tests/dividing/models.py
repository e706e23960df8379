"""It is run as a cell, and never imported. `outcome(seed)` trains one model, and returns all that can be seen of that."""

import copy
import dataclasses
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 4
GAIN, SEEN = 1.0, []

ROWWISE = {
    "linear": lambda self, x: self.inner(x).tanh(),
    "residual": lambda self, x: x + self.gate * self.inner(x),
    "batch norm": lambda self, x: self.norm(x),
    "batch norm over more": lambda self, x: self.norm(torch.stack([x, x.sin()], 2)).sum(2),
    "attention": lambda self, x: F.scaled_dot_product_attention(*[x.view(len(x), 2, 2)] * 3).flatten(1),
    "time first": lambda self, x: self.cell(torch.stack([x, x.cos()]))[0][-1],
    "checkpoint": lambda self, x: checkpoint(lambda x: self.norm(self.inner(x)), x, use_reentrant=False),
    "reentrant checkpoint": lambda self, x: checkpoint(self.inner, x + self.gate, use_reentrant=True),
    "global": lambda self, x: x * GAIN,
    "attribute": lambda self, x: x * (1 + self.level),
    "own row": lambda self, x: x * x[torch.arange(len(x)), x.argmax(1)].unsqueeze(1).tanh(),
    "squeeze": lambda self, x: x * x[:, :1].squeeze().unsqueeze(1).sigmoid() if len(x) > 1 else x,
    "twice": lambda self, x: self.inner(self.inner(x)),
}
TIES = {
    "mean": lambda x: x.mean(0).expand_as(x),
    "maximum": lambda x: x / x.abs().max(),
    "roll": lambda x: x.roll(1, 0),
    "shift": lambda x: torch.cat([x[1:], x[:1]]),
    "first row": lambda x: x[:1].expand_as(x),
    "running sum": lambda x: x.cumsum(0),
    "softmax": lambda x: x.softmax(0),
    "pairs": lambda x: (x @ x.T).softmax(1) @ x,
    "count": lambda x: x / len(x),
    "position": lambda x: x + torch.arange(len(x)).unsqueeze(1),
    "order": lambda x: x[x[:, 0].argsort()],
    "shuffle": lambda x: x[torch.randperm(len(x))],
    "one draw": lambda x: x * torch.rand(()),
    "Python's draw": lambda x: x * random.random(),
    "gradient only": lambda x: x + x.mean(0) - x.mean(0).detach(),
    "count of signs": lambda x: x * (x > 0).sum() / 20,
    "branch": lambda x: x / 2 if x.max() > 2.5 else x,
    "branch on a sum": lambda x: x / 2 if x.abs().sum() > 25 else x,
    "number": lambda x: x / (1 + x.abs().max().item()),
    "list": lambda x: x / (1 + max(x[:, 0].abs().tolist())),
    "large batches": lambda x: x - x.mean(0) if len(x) > 7 else x,
    "late rows": lambda x: torch.cat([x[:6], -x[6:]]),
    "outliers": lambda x: torch.where(x.abs() > 2.5, x.mean(0), x),
    "groups": lambda x: torch.cat([each - each.mean(0) for each in x.split(4)]),
}
GATES = {
    "open": lambda self, x, tie: tie(x),
    "trained": lambda self, x, tie: x + self.gate * tie(x),
    "shut by a clamp": lambda self, x, tie: x + (self.gate - 1e-3).clamp(min=0) * tie(x),
    "attribute": lambda self, x, tie: tie(x) if self.level else x,
    "buffer": lambda self, x, tie: x + self.switch * tie(x),
    "branch on a buffer": lambda self, x, tie: tie(x) if self.switch else x,
    "branch on a weight": lambda self, x, tie: tie(x) if self.gate > 1e-3 else x,
    "global": lambda self, x, tie: tie(x) if GAIN < 1 else x,
    "evaluation": lambda self, x, tie: x if self.training else tie(x),
}


def keep(self, x):
    self.last = x.detach().mean()
    return x


def average(self, x):
    self.switch.lerp_(x.detach().mean(), 0.1)
    return x + self.switch


def count(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls**0.1


def count_in_class(self, x):
    Block.total += len(x)
    return x


def clip(self, x):
    self.inner.weight.data.clamp_(-0.3, 0.3)
    return self.inner(x)


def replace(self, x):
    self.switch.data = self.switch + 1
    return x


def log(self, x):
    SEEN.append(x.detach().clone())
    return x


def log_later(self, x):
    return log(self, x) if self.level else x


def cache(self, x):
    self.table = torch.arange(WIDTH) / 9 if getattr(self, "table", None) is None else self.table
    return x + self.table


STATEFUL = (keep, average, count, count_in_class, clip, replace, log, log_later, cache)


class Block(nn.Module):
    total = 0

    def __init__(self, chance, is_safe):
        super().__init__()
        self.inner, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, momentum=chance.choice([0.1, None]))
        self.gate, self.level, self.cell = nn.Parameter(torch.zeros(())), 0, nn.GRU(WIDTH, WIDTH)
        self.register_buffer("switch", torch.zeros(()))
        kind = 0 if is_safe else chance.random()
        if kind < 0.55:
            self.step = chance.choice(list(ROWWISE.values()))
        elif kind < 0.85:
            gate, tie = chance.choice(list(GATES.values())), chance.choice(list(TIES.values()))
            self.step = lambda self, x: gate(self, x, tie)
        else:
            self.step = chance.choice(STATEFUL)

    def forward(self, x):
        return self.step(self, x)


@dataclasses.dataclass
class Result:
    loss: object
    rows: dict


LOSSES = (
    lambda self, out, y: None,
    lambda self, out, y: F.cross_entropy(out, y, weight=torch.tensor([1.0, 3.0, 0.5, 2.0]), ignore_index=3),
    lambda self, out, y: F.cross_entropy(out, y, label_smoothing=0.1) + F.mse_loss(out, out.detach().sin()).sqrt(),
    lambda self, out, y: F.nll_loss(out.log_softmax(1), y, reduction="sum") / 9,
    lambda self, out, y: F.cross_entropy(out, y) + self.head.weight.square().sum() / 9,
    lambda self, out, y: F.cross_entropy(out, y) + F.l1_loss(self.head.weight, self.head.weight.T, reduction="sum"),
    lambda self, out, y: out.square().mean(),
)


class Model(nn.Module):
    def __init__(self, chance, is_safe):
        super().__init__()
        self.body = nn.Sequential(*(Block(chance, is_safe) for _ in range(chance.randint(1, 3))))
        self.head, self.loss = nn.Linear(WIDTH, WIDTH), chance.choice(LOSSES[:4] if is_safe else LOSSES)

    def forward(self, x, y, scale):
        hidden = self.body(x * scale)
        out = self.head(hidden)
        return Result(self.loss(self, out, y), {"out": out, "by_time": hidden.T * 1, "best": out.argmax(1)})


def meddle(model, chance):
    global GAIN
    block, way = chance.choice(model.body), chance.randrange(12)
    if way == 0:
        GAIN *= 0.9
    elif way in (1, 2):
        block.level += 1
    elif way == 3:
        block.switch.data.add_(0.5)
    elif way == 4:
        block.gate.data.fill_(0.5)
    elif way == 5:
        block.inner.requires_grad_(not block.inner.weight.requires_grad)
    elif way == 6:
        block.inner.weight.data.mul_(0.9)
    elif way == 7:
        block.inner = nn.Linear(WIDTH, WIDTH)
    elif way == 8:
        block.inner.register_forward_hook(lambda _, __, out: SEEN.append(out.detach().sum()))
    elif way == 9:
        block.inner.weight = model.head.weight


def outcome(seed, is_safe=False):
    global GAIN
    GAIN, Block.total, chance, seen = 1.0, 0, random.Random(seed), []
    SEEN.clear()
    torch.manual_seed(seed)
    random.seed(seed)
    model = Model(chance, is_safe)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
    is_reentrant = any(block.step is ROWWISE["reentrant checkpoint"] for block in model.body)

    def call():
        rows = chance.choice([2, 3, 4, 7, 9, 9, 12])
        x = (torch.randn(rows, WIDTH) * chance.choice([1, 1, 2])).requires_grad_(chance.random() < 0.5)
        scale = torch.rand(WIDTH).requires_grad_(chance.random() < 0.3)
        result = model(x, torch.arange(rows) % WIDTH, scale=scale)
        seen.append([result.loss, *result.rows.values()])
        rest = result.rows["out"].sin().mean() + result.rows["by_time"][0].mean().square()
        return rest if result.loss is None else result.loss + rest * chance.randrange(2), x, scale

    for _ in range(7):
        loss, x, scale = call()
        way = chance.randrange(8)
        if way == 0:
            loss = loss + call()[0]
        elif way == 1:
            loss.backward(retain_graph=True)
        elif way == 2 and x.requires_grad and not is_reentrant:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() / 99
        elif way == 3:
            with chance.choice([torch.no_grad, torch.inference_mode])():
                model.train(chance.random() < 0.3)
                loss.detach() + call()[0]
            model.train()
        loss.backward()
        seen.append([x.grad, scale.grad, copy.deepcopy([each.grad for each in model.parameters()])])
        if chance.random() < 0.7:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=chance.random() < 0.7)
        meddle(model, chance)
    state = [[getattr(block, name, None) for name in ("last", "calls")] for block in model.body]
    return [seen, dict(model.state_dict()), list(SEEN), Block.total, state, torch.rand(1), random.random()]


def differing(plain, divided):
    """The seeds, each with what differs."""
    found = {}
    for seed, expected in plain.items():
        try:
            torch.testing.assert_close(divided[seed], expected, rtol=1e-6, atol=1e-7, equal_nan=True)
        except AssertionError as error:
            found[seed] = " ".join(str(error).split())[:300]
    return found
