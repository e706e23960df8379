"""Go through the motions of a task, so that the real one finds its imports done and its pages in place."""

from __future__ import annotations

from importlib import invalidate_caches

import torch

from nblaunch.shipping.send import ship
from nblaunch.shipping.shipment import Needs
from nblaunch.shipping.work import Call
from nblaunch.shipping.workspace import Peers, Workspace


def rehearse() -> None:
    invalidate_caches()
    call, workspace = Call(torch.neg, (torch.ones(1),), argument_names=("x",)), Workspace({}, torch.device("cpu"), True)
    parcel = ship(call, {}, Needs(), 1).parcel
    with parcel.file:
        workspace.receive(parcel, stays=False)
    workspace.reply(call.run({}, 0, 0), None, Peers(), stays=False).parcel("").file.close()
