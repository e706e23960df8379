"""Go through the motions of a task, so that the real one finds its imports done and its pages in place."""

from __future__ import annotations

from importlib import invalidate_caches
from typing import Any

import torch

from nblaunch.shipping.arrival import unpack
from nblaunch.shipping.outbound import ship
from nblaunch.shipping.reply import Reply
from nblaunch.shipping.shipment import Needs
from nblaunch.shipping.watching.baseline import Baseline
from nblaunch.shipping.work import Call


def rehearse() -> None:
    invalidate_caches()
    namespace: dict[str, Any] = {}
    parcel = ship(Call(torch.neg, (torch.ones(1),), argument_names=("x",)), namespace, Needs(), 1).parcel
    with parcel.file:
        arrival = unpack(parcel, namespace, torch.device("cpu"), {})
    baseline, reply = Baseline(namespace, arrival.memory), Reply(namespace, arrival.objects, arrival.free_number)
    baseline.watch(arrival.objects)
    reply.add_returned(arrival.work.run(namespace, 0, 0))
    baseline.changes()
    reply.parcel("").file.close()
