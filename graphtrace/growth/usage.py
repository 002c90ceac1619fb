"""What the user's source says will become of a container's items."""

from dataclasses import dataclass

from graphtrace.explain.kept_at import Kept
from graphtrace.source.uses import Use, Way


@dataclass(frozen=True)
class Usage:
    kept: Kept | None
    uses: list[Use]

    def has(self, *ways: Way) -> bool:
        return any(use.way in ways for use in self.uses)

    @property
    def is_bounded(self) -> bool:
        """A Dataset's cache has at most one entry for each index."""
        store = self.kept and self.kept.store
        is_datasets = bool(store and store.function.endswith(".__getitem__") and store.subscripts)
        return self.has(Way.BOUNDED) or (is_datasets and self.has(Way.LOOKED_UP, Way.INDEXED))

    @property
    def may_be_used(self) -> bool:
        return self.has(Way.WHOLE, Way.LOOKED_UP, Way.INDEXED, Way.EMPTIED, Way.DELETED)

    def reads_again(self, is_unseen: bool) -> bool:
        """`is_unseen` is for memory that no op is seen to read. There the source decides."""
        is_indexed = self.has(Way.INDEXED) and not self.has(Way.LOOKED_UP)
        return self.has(Way.SAMPLED) or (is_unseen and is_indexed)

    def joins(self, anywhere: bool) -> bool:
        """By code that is sure to run: the function that adds to it, or the one that owns it."""
        return any(
            anywhere
            or use.in_scope in (use.scope, "")
            or (self.kept and use.function == self.kept.store.function)
            for use in self.uses
            if use.way in (Way.WHOLE, Way.PASSED)
        )
