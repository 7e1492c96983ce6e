"""The places of a drilled run: a scratch directory takes the saves, and the real places are only read."""

from ckptkit.run.abandonment import has_seen
from ckptkit.run.order import Listing, Order
from ckptkit.run.places import Places
from ckptkit.run.records import Committed, Record


class DrillPlaces(Places):
    def visible(self, listings: list[Listing]) -> list[Listing]:
        """Once the drill has saved, it ignores what the real job has saved since, which would go further."""
        if not (heads := Order(listings[:1]).heads):
            return listings

        def is_known(record: Record) -> bool:
            return isinstance(record, Committed) and has_seen(heads[0], record)

        return [
            listings[0],
            *(Listing({k: v for k, v in each.records.items() if is_known(v)}) for each in listings[1:]),
        ]
