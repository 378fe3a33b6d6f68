"""The sizes past which input is refused. docs/data.md lists them."""

MAX_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_LINE_CHARACTERS = 16_000_000
MAX_CLASSES = 1_000_000
MAX_NESTING = 100
MAX_XML_BYTES = 64 << 20
