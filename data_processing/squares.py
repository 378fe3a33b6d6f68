"""How a picture becomes the square that a network takes."""

from dataclasses import dataclass

CENTER_FRACTION = 224 / 256


@dataclass(frozen=True)
class Preprocessing:
    """`resize` is "crop" (central 80 % of each side), "center", "squash" or "pad"."""

    size: int
    channels: int = 3
    resize: str = "crop"
    interpolation: str = "bilinear"

    def description(self) -> dict[str, object]:
        """For JSON files, in which bilinear interpolation goes without saying."""
        return {name: value for name, value in vars(self).items() if value != "bilinear"}
