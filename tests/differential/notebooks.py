"""Write a small random notebook from a seed."""

import random
import textwrap
from pathlib import Path
from typing import NamedTuple

WORLD = Path(__file__).with_name("world.py").read_text()
FIRST_LINE = "random.seed(0); np.random.seed(0); torch.manual_seed(0); seen = []"
KINDS = ("ranks", "function", "folds", "kept", "background")
NAMES = "abcdefgh"
# `hidden` holds objects that no launched code reads by that name. `seen` is what plain cells saw on the way.
STATE = f"fingerprint(*(globals().get(name, 'unbound') for name in {[*NAMES, 'x', 'y', 'hidden']}), Config), seen"

_FRESH = (
    *("[1, 2]", "{'k': 1, 'j': 2}", "{1}", "bytearray(2)", "Slots()", "Config", "collections.defaultdict(list)"),
    *("np.arange(6.)", "np.zeros((3, 2))", "np.arange(700.)", "torch.arange(6.)", "torch.zeros(2, 3)", "frame()"),
    *("np.ma.masked_array(np.arange(4.), [0, 1, 0, 0])", "trainer()", "StandardScaler()", "nn.Linear(1, 1)"),
    *("np.random.default_rng(0)", "random.Random(0)", "0", "'text'"),
)
_HOLDING = (
    *("{0}", "[{0}, {1}]", "({0},)", "Pair({0}, {1})", "{{'k': {0}}}", "Node({0})", "Cached({0})", "Table(j={0})"),
    *("collections.deque([{0}])", "collections.OrderedDict(j={0}, k={1})", "types.SimpleNamespace(k={0})"),
    *("closure({0})", "Node({0}).remember", "functools.partial(poke, {0}, n={n})", "objects({0}, {1})"),
    *("view({0}, {n})",) * 4,
)
# These depend on what another worker may be changing.
_READING = ("part({0}, {n})",) * 5 + ("random.random()", "torch.rand(2)", "np.random.rand(2)")


class Step(NamedTuple):
    how: str  # plain, same, split, function, folds, start, wait, stop
    code: str = ""
    out: str | None = None

    def plainly(self):
        """Code with the same outcome in an ordinary notebook."""
        if self.how in ("split", "folds"):
            return f"for worker in (0, 1):\n{textwrap.indent(self.code, '    ')}"
        return self.code if self.how in ("plain", "same", "wait") else "pass"


class _Writer:
    def __init__(self, seed):
        self.chance, self.names = random.Random(seed), []

    def value(self, reads=True):
        pick = self.chance.choice
        if not self.names or self.chance.random() < 0.35:
            return pick(_FRESH if reads else [each for each in _FRESH if "trainer" not in each and "nn." not in each])
        return pick(_HOLDING + _READING * reads).format(pick(self.names), pick(self.names), n=self.number())

    def number(self):
        return self.chance.randrange(1, 1000)

    def setup(self):
        lines = []
        for name in NAMES:
            lines.append(f"{name} = {self.value()}")
            self.names.append(name)
        return "\n".join([*lines, f"hidden = [{', '.join(self.chance.sample(self.names, 4))}, {self.value()}]"])

    def statements(self, is_plain=False):
        lines = []
        for _ in range(self.chance.randint(1, 6)):
            one, new = self.chance.choice(self.names), self.chance.choice([*NAMES, "x", "y"])
            poke = f"poke({self.chance.choice([one, one, f'part({one}, {self.number()})'])}, {self.value()}, {self.number()})"
            kinds = {poke: 10, f"{new} = {self.value()}": 4, f"del {one}": len(self.names) > 3}
            kinds[f"if random.random() < 0.5: {one} = {self.value()}"] = 1
            kinds["if random.random() < 0.2: raise ValueError"] = 0.5
            kinds[f"seen.append(fingerprint({one}))"] = 4 * is_plain
            lines += self.chance.choices(list(kinds), list(kinds.values()))
            if lines[-1].startswith("del"):
                self.names.remove(one)
            elif lines[-1].startswith(f"{new} =") and new not in self.names:
                self.names.append(new)
        return "\n".join([*lines, "pass"])

    def fills(self, appends, worker="worker"):
        def line():
            target = self.chance.choice(self.names)
            return f"fill({target}, {self.value(reads=False)}, {worker}, {self.number()}, {appends})"

        # A name that a failed cell never bound would stop one worker, and not the other.
        return "\n".join(f"with suppress(NameError): {line()}" for _ in range(self.chance.randint(1, 5)))


def generate(kind, seed):
    writer = _Writer(f"{kind} {seed}")
    chance, steps = writer.chance, [Step("plain", writer.setup())]

    def sometimes_plain():
        steps.extend([Step("plain", writer.statements(is_plain=True))] if chance.random() < 0.6 else [])

    def out():
        return chance.choice(writer.names) if kind == "kept" and chance.random() < 0.3 else None

    if kind == "background" and chance.random() < 0.3:
        code = writer.statements()
        return [*steps, Step("start", code), Step("wait", code)]
    # Kept ranks don't see each other's rows, so after a split, code that reads would differ from a plain cell's.
    kept_ranks_split = chance.random() < 0.3
    for _ in range(chance.randint(1, 4 if kind == "kept" else 2)):
        if kind == "background":
            code = writer.fills(appends=True, worker="1")
            steps += [Step("start", code), Step("plain", writer.fills(appends=True, worker="0")), Step("wait", code)]
        elif kind in ("function", "folds"):
            steps.append(Step(kind, writer.fills(appends=kind == "folds")))
        elif kept_ranks_split if kind == "kept" else chance.random() < 0.4:
            steps.append(Step("split", writer.fills(appends=False), out()))
        else:
            steps.append(Step("same", writer.statements(), out()))
        sometimes_plain()
    return [*steps, Step("stop")] if kind == "kept" else steps


def as_text(steps):
    return "\n".join(f"# --- {step.how}{f' --out {step.out}' if step.out else ''}\n{step.code}" for step in steps)
