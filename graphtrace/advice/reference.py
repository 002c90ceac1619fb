"""A path as source code would write it: the last name, and the subscripts after that."""

from graphtrace.model.paths import Anchorage, Hop, Link, Path, Root

QUEUE_ITEMS = Hop(Link.ATTRIBUTE, "queue")
OPEN_LINKS = (Link.ITEM, Link.DICT_KEY)


class Reference:
    def __init__(self, path: Path, owner_type: str, is_attribute: bool = False) -> None:
        """`is_attribute` is for a path whose first name is some object's, and not a variable."""
        root, hops = path
        self.is_cell = bool(hops) and hops[0].link == Link.CONTENT
        if self.is_cell:
            scope, _, variable = root.name.rpartition(".")
            root, hops = Root(Anchorage.NAME, scope), (Hop(Link.ATTRIBUTE, variable), *hops[1:])
        if owner_type.endswith("Queue"):
            hops = tuple(hop for hop in hops if hop != QUEUE_ITEMS)
        self.path, self.owner_type = Path(root, hops), owner_type
        named = [at for at, hop in enumerate(hops) if _is_name(hop)]
        self.name = hops[named[-1]].label if named else ""
        self.subscripts = list(map(_subscript, hops[named[-1] + 1 if named else 0 :]))
        self.is_variable = named[-1:] == [0] and not is_attribute

    @property
    def is_hooks(self) -> bool:
        """One of the dicts in which torch keeps a tensor's, a module's or an optimizer's hooks."""
        return self.name.startswith("_") and self.name.endswith("_hooks")

    def passes(self, *names: str) -> bool:
        return any(hop.link == Link.ATTRIBUTE and hop.label in names for hop in self.path.hops)

    @property
    def container(self) -> str:
        """For people: the path from its first name, less a last [*]."""
        root, hops = self.path
        hops = hops[:-1] if hops and hops[-1].link in OPEN_LINKS else hops
        return "".join(map(str, hops)).removeprefix(".") or str(root)


def _is_name(hop: Hop) -> bool:
    return hop.link in (Link.ATTRIBUTE, Link.PART) and hop.label.replace("*", "0").isidentifier()


def _subscript(hop: Hop) -> str:
    return "*" if hop.link in OPEN_LINKS else repr(hop.label) if hop.link == Link.KEY else hop.label
