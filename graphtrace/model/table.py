"""A list of records that pandas can take in one call."""

from typing import Any, TypeVar

Row = TypeVar("Row")


class Table(list[Row]):
    def to_pandas(self) -> Any:
        """A DataFrame with a row for each record. A tag becomes its own columns."""
        import pandas

        return pandas.DataFrame([_flat(row) for row in self])


def _flat(row: Any) -> dict[str, Any]:
    fields = dict(
        row if isinstance(row, dict) else row.to_dict() if hasattr(row, "to_dict") else vars(row)
    )
    if "tag" in fields:
        tag = fields.pop("tag")
        fields |= {
            name: tag and tag[name] for name in ("op", "file", "line", "module", "phase", "step")
        }
    return fields
