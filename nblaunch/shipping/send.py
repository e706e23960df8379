"""Pack a piece of work with everything of the notebook that it reads."""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle

from nblaunch import phrases
from nblaunch.errors import ShippingError
from nblaunch.shipping.changes import Kind
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.packer import KeptPacker, Packer
from nblaunch.shipping.parcel import OBJECT_GROWTH, fits_in_memory, write_parcel
from nblaunch.shipping.pickler import Pickled
from nblaunch.shipping.shipment import Earlier, Needs, Shipment
from nblaunch.shipping.sizes import largest_variables
from nblaunch.shipping.work import Call, Cell, Fetch
from nblaunch.system import anonymous_file, collection_paused, free_memory

_LARGE_BYTES = 100 * 2**20


@collection_paused()
def ship(
    work: Call | Cell,
    namespace: dict[str, Any],
    needs: Needs,
    rank_count: int,
    earlier: Earlier | None = None,
    may_run_once: bool = False,
) -> Shipment:
    packer = (KeptPacker if earlier else Packer)(
        work, namespace, needs, rank_count > 1 and not may_run_once, earlier or Earlier()
    )
    first_number = packer.earlier.first_number

    def largest() -> str:
        return largest_variables({**packer.variables, **(work.arguments() if isinstance(work, Call) else {})})

    def open_file(array_bytes: int, object_bytes: int) -> io.FileIO:
        needed = array_bytes + object_bytes * (1 + OBJECT_GROWTH * rank_count)
        if not fits_in_memory(needed):
            raise ShippingError(
                f"This launch needs about {phrases.size(needed)} of memory, and {phrases.size(free_memory())} is free. "
                f"The largest variables: {largest()}.\nFree some memory, or keep large arrays in a file: "
                "np.load(path, mmap_mode='r') travels by reference."
            )
        return anonymous_file()

    try:
        pickles = {"work": packer.pack()._replace(first_number=first_number)}
        memo = packer.memo.copy()
        if writes := [change for change in packer.earlier.changes if change.kind is Kind.ELEMENTS]:
            packer.refer = packer.memory.refer  # these are the contents themselves, and no views
            pickles["writes"] = packer.pickled(writes)
        preamble, process = packer.preamble()
        pickles["preamble"] = Pickled(cloudpickle.dumps(preamble), [])
        parcel = write_parcel(pickles, packer.memory, open_file)
        return Shipment(
            parcel,
            namespace,
            work,
            largest() if parcel.size > _LARGE_BYTES else "",
            packer.notes,
            packer.variables,
            packer.names_read,
            packer.modules,
            process,
            packer.module_data,
            first_number,
            memo,
            packer.codes,
            packer.classes,
        )
    finally:
        packer.forget()


def ship_request(fetch: Fetch, namespace: dict[str, Any], first_number: int) -> Shipment:
    """It reads nothing of the notebook, so nothing that the notebook has become can make it fail."""
    pickles = {"request": Pickled(pickle.dumps(fetch), [], first_number)}
    return Shipment(write_parcel(pickles, Outgoing(), lambda *_: anonymous_file()), namespace, fetch)
