"""Notebook and ranks in one interpreter. Only the processes are left out: all that travels is really pickled."""

import ast
import builtins
import textwrap
from types import SimpleNamespace

import torch

from nblaunch.cell import analyse
from nblaunch.flags import parse_line
from nblaunch.shipping.baseline import BackgroundBaseline, Baseline
from nblaunch.shipping.names import CellReads
from nblaunch.shipping.randomness import read_random_state, restore_random_state
from nblaunch.shipping.send import ship
from nblaunch.shipping.shipment import Needs
from nblaunch.shipping.sync import Sync
from nblaunch.shipping.work import Call, Cell, Fetch
from nblaunch.shipping.workspace import Peers, Workspace
from nblaunch.shipping.write_back import WriteBack

RANKS = [0, 1]


def new_namespace():
    return {"__name__": "__main__", "__builtins__": builtins}


class Rank:
    def __init__(self, rank):
        self.rank, self.random_state = rank, None
        self.workspace = Workspace(new_namespace(), torch.device("cpu"), leads=rank == 0)

    def run(self, shipment, offered=None, stays=False, fold=0):
        """The reply, and what is unsent."""
        workspace, notebooks_state, value, error = self.workspace, read_random_state(), None, None
        self.random_state = workspace.receive(shipment.parcel, stays) or self.random_state
        restore_random_state(self.random_state)
        work = workspace.work
        if isinstance(work, Cell):
            workspace.provide({"rank": self.rank, "fold": fold})
        try:
            value = None if isinstance(work, Fetch) else work.run(workspace.namespace, self.rank, fold)
        except Exception as raised:
            error = raised

        def offer(digests):
            taken = digests & offered
            offered.update(digests)
            return taken

        unsent = workspace.unsent((), ()) if stays else None
        reply = workspace.reply(value, error, Peers(None if offered is None else offer), stays)
        self.random_state = read_random_state()
        restore_random_state(notebooks_state)
        return reply.parcel(""), unsent


class Plain:
    def __init__(self):
        self.namespace = new_namespace()

    def plain(self, code):
        """The name of the error, if there was one."""
        try:
            exec(code, self.namespace)
        except Exception as error:
            return type(error).__name__
        return None


class Launching(Plain):
    """Each method runs a piece of code in one kind of launch."""

    def __init__(self):
        super().__init__()
        self.notes, self.changed = [], {}

    def _analyse(self, line, code, in_ranks=()):
        shell = SimpleNamespace(
            user_ns=self.namespace,
            transform_cell=str,
            transform_ast=lambda tree: tree,
            history_manager=SimpleNamespace(input_hist_parsed=[]),
            compile=SimpleNamespace(cache=lambda *_, **__: "<cell>", flags=0),
        )
        return analyse(shell, parse_line(line), line, code, len(RANKS), in_ranks)

    def _replies(self, shipment):
        offered = set()
        with shipment.parcel.file:
            return {rank: Rank(rank).run(shipment, offered)[0] for rank in RANKS}

    def _record(self, write_back, answers):
        self.notes += write_back.notes
        self.changed = write_back.changed
        return type(answers[0].error).__name__ if answers[0].error else None

    def start(self, code, baseline=BackgroundBaseline):
        cell, needs = self._analyse("", code)
        shipment = ship(cell, self.namespace, needs, len(RANKS))
        self._running = cell, baseline(shipment), self._replies(shipment)

    def wait(self, _=""):
        cell, baseline, replies = self._running
        write_back, answers = WriteBack(baseline), baseline.open_all(replies)
        write_back.of_cell(cell, answers, RANKS)
        restore_random_state(answers[0].summary.random_state)
        baseline.close()
        return self._record(write_back, answers)

    def same(self, code):
        self.start(code, Baseline)
        return self.wait()

    def split(self, code):
        return self.same(code.replace("worker", "rank"))

    def _define(self, code):
        exec(f"def work(worker):\n{textwrap.indent(code, '    ')}", self.namespace)
        return self.namespace.pop("work")

    def function(self, code):
        shipment = ship(Call(self._define(code), takes_index=True), self.namespace, Needs(), len(RANKS))
        write_back = WriteBack(baseline := Baseline(shipment))
        write_back.of_function(answers := baseline.open_all(self._replies(shipment)), RANKS)
        return self._record(write_back, answers)

    def folds(self, code, count=2):
        shipment = ship(Call(self._define(code), folds=tuple(range(count))), self.namespace, Needs(), 1)
        write_back, folds = WriteBack(baseline := Baseline(shipment)), []
        with shipment.parcel.file:
            for fold in range(count):
                answers = baseline.open_all({0: Rank(0).run(shipment, fold=fold)[0]})
                folds.append(write_back.of_one_fold(answers))
        write_back.of_folds(folds, are_complete=True, gathered={})
        return self._record(write_back, answers)


class Keeping(Launching):
    def __init__(self, loses=lambda: False):
        """`loses` says whether a reply is lost on its way, as to an interrupt or a lack of memory."""
        super().__init__()
        self.sync, self.ranks = Sync(self.namespace), [Rank(rank) for rank in RANKS]
        self._loses, self._was_taken = loses, False

    def _exchange(self, shipment):
        offered, cell = set(), shipment.work if isinstance(shipment.work, Cell) else None
        with shipment.parcel.file:
            for each in self.ranks:
                each.workspace.confirm(self._was_taken)
            replied = {each.rank: each.run(shipment, offered, stays=True) for each in self.ranks}
        self.sync.record_delivery(shipment)
        self.sync.record_unsent({rank: unsent for rank, (_, unsent) in replied.items()}, 0)
        self._was_taken = bool(cell) or not self._loses()
        if not self._was_taken:
            for parcel, _ in replied.values():
                parcel.file.close()
            return None
        answers = self.sync.open_all({rank: parcel for rank, (parcel, _) in replied.items()})
        return self._record(self.sync.settle(cell, answers, RANKS), answers)

    def same(self, code, out=None):
        known = out in {*self.namespace, *self.sync.names_in_ranks()}
        cell, needs = self._analyse(f"--out {out}" if known else "", code, self.sync.names_in_ranks())
        while isinstance(shipment := self.sync.ship(cell._replace(out=cell.out or ()), needs, len(RANKS)), Fetch):
            self._exchange(self.sync.request(shipment))
        return self._exchange(shipment)

    def split(self, code, out=None):
        return self.same(code.replace("worker", "rank"), out)

    def plain(self, code):
        if not self.sync.is_current or self.sync.objects:
            reads, compiled = CellReads(ast.parse(code)), compile(code, "", "exec")
            deleted = reads.deleted.intersection(self.sync.stale_names)
            for _ in range(20):
                if not (fetch := self.sync.needed_by([compiled], deleted)):
                    break
                self._exchange(self.sync.request(fetch))
            else:
                raise AssertionError("what was fetched stays stale")
            self.sync.expect_assignment(reads.surely_bound)
        return super().plain(code)

    def stop(self, _=""):
        self._exchange(self.sync.request(Fetch(None)))
        return None if self._was_taken else self.stop()
