"""Bring the workers' changes into the notebook as it is now, and say what couldn't be."""

from __future__ import annotations

import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from nblaunch import phrases
from nblaunch.shipping.baseline import Baseline
from nblaunch.shipping.changes import Change, Kind, Mark, apply_changes
from nblaunch.shipping.devices import gpu_homes, send_home
from nblaunch.shipping.graph import ATOMS, Path, find_paths, reachable
from nblaunch.shipping.kinds import has_methods, is_frame, is_stateful
from nblaunch.shipping.memory import Extent
from nblaunch.shipping.merge import Merged, Merger, Workers, is_generator, significant, unseen_assignments
from nblaunch.shipping.pickler import Comparer
from nblaunch.shipping.reply import LABELS_START, Answer
from nblaunch.shipping.versions import Versions
from nblaunch.shipping.work import Cell

_CHANGED = "nblaunch.last_run().changed"


class WriteBack:
    """One for each run. Afterwards `notes` has the lines for the user, and `changed` the unapplied versions."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline, self._namespace = baseline, baseline.namespace
        self.notes: list[str] = []
        self.changed = ChainMap[str, Any]()
        self.applied: list[Change] = []
        self.own: list[Change] = []  # what the notebook did meanwhile
        self.disputed: dict[str, Any] = {}  # the variables in which that clashed
        self.by_rank: dict[int, list[Change]] = {}
        self._differing: set[str] = set()
        self._paths: dict[int, Path | None] = {}

    def of_cell(self, cell: Cell | None, answers: dict[int, Answer], ranks: list[int]) -> None:
        """The first of `ranks` leads. Without a cell, these are the answers of kept ranks to a request."""
        gathers, lead = cell.gather if cell else (), answers.get(ranks[0])
        changes = self.combine_ranks(answers, ranks, gathers)
        if lead is None:
            self.keep_aside(changes, "Other ranks changed {}. Their version is in {}.")
        elif differing := sorted({*self._differing, *_differing_names(answers)}):
            self.notes.append(
                f"The ranks differ in {phrases.listed(differing)}, and the notebook has rank 0's. "
                f"`--gather {differing[0]}` brings every rank's."
            )
        gathered = self._gathered(gathers, answers, ranks)
        homes = gpu_homes(self._baseline.objects.values()) if lead and changes else []
        self.apply([*(changes if lead else ()), *self._binding(gathered)])
        if lead:
            sys.path += [entry for entry in lead.summary.import_path if entry not in sys.path]
            RemovableHandle.next_id = max(RemovableHandle.next_id, lead.summary.next_hook_id)
            send_home(homes, chain(self._baseline.objects.values(), lead.new_objects.values()) if changes else ())
            self.keep_aside(lead.withheld, "In {}, what holds such a part keeps its old value. The ranks' is in {}.")

    def of_function(self, answers: dict[int, Answer], ranks: list[int]) -> None:
        """Nothing is applied. What the function changed and didn't return is kept aside."""
        self.keep_aside(
            self.combine_ranks(answers, ranks, without_returned=True),
            "The function changed {} without returning the result, so the notebook's copy is as it was. "
            "The function's is in {}.",
        )

    def of_one_fold(self, answers: dict[int, Answer]) -> list[Change]:
        """Nothing is applied yet."""
        changes = self.combine_ranks(answers, sorted(answers))
        if self._differing:
            self.notes.append(
                f"The ranks of a fold differ in {phrases.listed(sorted(self._differing))}. Rank 0's stands."
            )
        return changes

    def of_folds(self, folds: list[list[Change]], *, are_complete: bool, gathered: dict[str, Any]) -> None:
        if not are_complete:  # half of a merge would change the inputs, and so keep a rerun from resuming
            message = "Folds changed {} and not all of them finished, so the notebook's copy is as it was."
            self._report([each for changes in folds for each in changes], folds, message + " Each fold's is in {}.")
            self.apply(self._binding(gathered))
            return
        folds = [[change for change in changes if not is_generator(change.target)] for changes in folds]
        merged = self._merge(
            Workers.FOLDS, dict(enumerate(folds)), lambda target, _: self._baseline.original(target, None)
        )
        named = self._report(
            merged.clashes,
            folds,
            "Folds changed {} in the same places, so there the notebook's copy is as it was. "
            "Return such values instead; each fold's is in {}.",
            gathered,
        )
        self._report(
            merged.repeats,
            folds,
            "Several folds made the same change to {}, and it counts once. "
            "If they were adding to a total, return the parts instead; each fold's version is in {}.",
            {*gathered, *named},
        )
        self.apply([*merged.changes, *self._binding(gathered)])

    def combine_ranks(
        self,
        answers: dict[int, Answer],
        ranks: list[int],
        gathers: Collection[str] = (),
        without_returned: bool = False,
    ) -> list[Change]:
        """What the ranks did, as if it had been one worker."""
        by_rank = self._changes_by_rank(answers)
        for answer in answers.values():
            self.notes += answer.summary.notes
            for targets, error in answer.unloadable:
                self._note_failure(targets, error)
        if lead := answers.get(ranks[0]):
            updates = [*lead.bound.items(), *((name, Mark.REMOVED) for name in lead.summary.deleted)]
            by_rank[ranks[0]] += [Change(Kind.ENTRIES, self._namespace, updates)] * bool(updates)
            if others := [each for rank in by_rank.keys() - ranks[:1] for each in by_rank[rank]]:
                by_rank[ranks[0]] += unseen_assignments(by_rank[ranks[0]], others)
        if without_returned:
            returned = {
                id(self._baseline.objects[number]) for each in answers.values() for number in each.summary.returned
            }
            by_rank = {rank: [each for each in own if id(each.target) not in returned] for rank, own in by_rank.items()}
        merged = self._merge(Workers.RANKS, by_rank, self._baseline.original)
        variables = {} if without_returned else self._variables_holding(self._beside_replicas(merged), gathers)
        if variables:
            self._differing = set(variables)
            versions = Versions(variables, self._namespace, [by_rank.get(rank, []) for rank in ranks], as_list=True)
            self.changed.maps.append(versions)  # type: ignore[arg-type]
        self.by_rank = by_rank
        return merged.changes

    def _beside_replicas(self, merged: Merged) -> list[Change]:
        """The clashes, but for those of replicas: where the trained weights agree, buffers and the like may not."""
        in_dispute, parts = {id(each.target) for each in merged.clashes}, set[int]()
        trained = [each.target for each in merged.changes if isinstance(each.target, torch.nn.Parameter)]
        for model in self._models_holding(trained).values() if in_dispute else ():
            if in_dispute.isdisjoint(map(id, model.parameters())):
                tables = (each for layer in model.modules() for name, each in vars(layer).items() if name[0] == "_")
                held = (each for each in reachable(model).values() if issubclass(type(each), torch.Tensor))
                parts.update(map(id, chain(model.modules(), tables, held)))
        return [each for each in merged.clashes if id(each.target) not in parts]

    def _changes_by_rank(self, answers: dict[int, Answer]) -> dict[int, list[Change]]:
        """A rank sends only the digest of a change that another rank sends."""
        objects, by_digest, by_rank = self._baseline.objects, dict[bytes, list[Change]](), {}
        for answer in answers.values():
            by_target = defaultdict(list)
            for change in answer.changes if answer.summary.digests else ():
                by_target[id(change.target)].append(change)
            for number, digest in answer.summary.digests.items():
                if sent := by_target.get(id(objects[number])):
                    by_digest.setdefault(digest, sent)
        for rank, answer in answers.items():
            shared = [change for digest in answer.summary.digests.values() for change in by_digest.get(digest, ())]
            by_rank[rank] = shared if answer.summary.digests else list(answer.changes)
        return by_rank

    def _gathered(self, names: Iterable[str], answers: dict[int, Answer], ranks: list[int]) -> dict[str, Any]:
        gathered, by_rank = {}, {rank: answers[rank].gathered if rank in answers else {} for rank in ranks}
        went_well = len(answers) == len(ranks) and not any(answer.error for answer in answers.values())
        for name in names:
            missing = [rank for rank in ranks if name not in by_rank[rank]]
            if len(missing) < len(ranks):
                gathered[name] = [each.get(name) for each in by_rank.values()]
            if missing and (name in gathered or went_well):
                outcome = "has None there" if name in gathered else "wasn't gathered"
                self.notes.append(f"`{name}` didn't come from {phrases.ranks(missing)}, so it {outcome}.")
        return gathered

    def _binding(self, variables: dict[str, Any]) -> list[Change]:
        return [Change(Kind.ENTRIES, self._namespace, list(variables.items()))] * bool(variables)

    def apply(self, changes: list[Change]) -> None:
        """To the notebook as it is now. Where it has changed the same places meanwhile, its own changes stand."""
        self.own = [change for change in self._baseline.own_changes(changes) if change.updates] if changes else []
        theirs = changes
        if self.own:
            by_worker = {0: self.own, 1: theirs}
            merged = self._merge(
                Workers.NOTEBOOK_AND_RUN, by_worker, lambda target, _: self._baseline.before_both(target)
            )
            message = "{} changed both in the notebook and in the ranks. The notebook's stands, and theirs is in {}."
            self.disputed = self._report([*merged.clashes, *self._orphaned(theirs)], [theirs], message, as_list=False)
            if repeated := self._variables_holding(
                [each for each in merged.repeats if each.target is not self._namespace]
            ):
                self.notes.append(
                    f"The notebook and the ranks made the same change to {phrases.listed(repeated)}. It counts once."
                )
            changes = merged.changes
        failures = apply_changes(changes)
        for change, error in failures:
            self._note_failure([change.target], error)
        self.applied = changes

    def _orphaned(self, theirs: list[Change]) -> list[Change]:
        """Changes to the former value of a variable that the notebook has rebound, which no name may lead to."""
        names = {name for change in self.own if change.target is self._namespace for name, _ in change.updates}
        present, sent = set(map(id, self._namespace.values())), self._baseline.variables()
        former = reachable(*(sent[name] for name in names & sent.keys() if id(sent[name]) not in present))
        candidates = [change for change in theirs if id(change.target) in former]
        held = reachable(*self._namespace.values()) if candidates else {}
        return [change for change in candidates if id(change.target) not in held]

    def keep_aside(self, changes: list[Change], message: str) -> None:
        self._report(changes, [changes], message, as_list=False)

    def _report(
        self,
        places: list[Change],
        workers: list[list[Change]],
        message: str,
        unnamed: Collection[str] = (),
        as_list: bool = True,
    ) -> dict[str, Any]:
        if variables := self._variables_holding(places, unnamed):
            self.notes.append(message.format(phrases.listed(variables), _CHANGED))
            self.changed.maps.insert(0, Versions(variables, self._namespace, workers, as_list).freeze())  # type: ignore[arg-type]
        return variables

    def _note_failure(self, targets: list[Any], error: Exception) -> None:
        paths = [path.text for path in self._paths_to(targets)]
        names = phrases.listed(paths) or "an object"
        self.notes.append(f"A change to {names} couldn't be made in the notebook ({type(error).__name__}: {error}).")

    def _merge(self, workers: Workers, by_worker: dict[int, list[Change]], original: Callable[..., Any]) -> Merged:
        return Merger(workers, self.equal, original, self._wholes).merge(by_worker)

    def equal(self, one: Any, other: Any) -> bool:
        if one is other:
            return True
        if type(one) in ATOMS or type(other) in ATOMS or isinstance(one, np.generic):
            return type(one) is type(other) and bool(one == other or (one != one and other != other))
        try:
            return self._comparer.pickled(one).digest() == self._comparer.pickled(other).digest()
        except Exception:
            return False

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(value): number for number, value in self._baseline.objects.items() if is_stateful(value)}

    @cached_property
    def _comparer(self) -> Comparer:
        # What kept ranks made themselves goes by value, since only the lead's has a number.
        shared = {key: number for key, number in self._numbers.items() if number < LABELS_START}
        return Comparer(self._namespace, Extent.digest, shared)

    @cached_property
    def _roots(self) -> dict[str, Any]:
        """The notebook's own names come first, also for what was sent as an argument or inside something else."""
        sent, namespace = self._baseline.variables(), self._namespace
        own = {name: value for name, value in sent.items() if name in namespace}
        taken = set(map(id, own.values()))
        for name, value in namespace.items():
            if not name.startswith("_") and name not in own and id(value) in self._numbers and id(value) not in taken:
                own[name] = value
        taken = set(map(id, own.values()))
        return {**own, **{name: value for name, value in sent.items() if id(value) not in taken}}

    def _paths_to(self, targets: list[Any]) -> list[Path]:
        if missing := [each for each in targets if id(each) not in self._paths]:
            found = find_paths(missing, self._roots, self._namespace)
            self._paths.update({id(each): found.get(id(each)) for each in missing})
        return [path for each in targets if (path := self._paths[id(each)])]

    def _models_holding(self, targets: list[Any]) -> dict[str, Any]:
        """The shortest path to a parameter may lead through its optimizer, or a list of parameters."""
        tensors = {id(each) for each in targets if issubclass(type(each), torch.Tensor)}
        models = {name: each for name, each in self._roots.items() if issubclass(type(each), torch.nn.Module)}
        return {
            name: each
            for name, each in (models.items() if tensors else ())
            if not tensors.isdisjoint(map(id, chain(each.parameters(), each.buffers())))
        }

    def _wholes(self, targets: list[Any]) -> Iterator[Mapping[int, Any]]:
        targets = [each for each in targets if each is not self._namespace]
        owners = {id(each): each for each in self._models_holding(targets).values()}
        for path in self._paths_to(targets):
            owner = next((each for each in path.holders if has_methods(each, from_library=True)), None)
            owners.update({} if owner is None else {id(owner): owner})
        # An array or a list that has a name of its own is more than a part of what also holds it.
        apart = {id(each) for each in self._roots.values() if type(each) in (np.ndarray, list, dict) or is_frame(each)}
        for owner in owners.values():
            yield {key: part for key, part in reachable(owner).items() if key not in apart}

    def _variables_holding(self, places: list[Change], unnamed: Collection[str] = ()) -> dict[str, Any]:
        if not (places := [each for each in map(significant, places) if each]):
            return {}
        targets = [change.target for change in places if change.target is not self._namespace]
        found = self._models_holding(targets)
        for path in (each for each in self._paths_to(targets) if not each.text.endswith(".grad")):
            # A copy of a module or a class would be that very one, so the innermost stands for it.
            definitions = [each for each in path.holders[1:] if issubclass(type(each), (type, ModuleType))]
            found.update({definitions[-1].__name__: definitions[-1]} if definitions else {path.name: path.holders[0]})
        for each in targets:
            if issubclass(type(each), (type, ModuleType)) and not any(each is value for value in found.values()):
                found[each.__name__] = each
        rebound = (name for change in places if change.target is self._namespace for name, _ in change.updates)
        found.update({name: found.get(name) for name in rebound})
        return {name: found[name] for name in sorted(found) if name not in unnamed}


def _differing_names(answers: dict[int, Answer]) -> list[str]:
    first, *others = (answer.summary.name_digests for answer in answers.values())
    return [name for name, digest in first.items() if any(each.get(name, digest) != digest for each in others)]
