"""How a run tells that it meets the same data again."""

from typing import Protocol


class Identified(Protocol):
    """Records, arrays and datasets all are."""

    def __len__(self) -> int: ...

    def digest(self) -> str:
        """Coarse, and all that a model folder of version 1 has recorded. It must never change."""

    def content(self) -> str:
        """Covers every example and label, as far as they can be read again."""

    def has_content(self, content: str) -> bool:
        """False only if this is certainly other data than that which gave `content`."""

    def sample(self) -> str:
        """Kept with whatever these examples choose, such as the best epoch."""

    def overlaps(self, sample: str) -> bool:
        """Whether a figure measured on these examples would profit from that choice."""
