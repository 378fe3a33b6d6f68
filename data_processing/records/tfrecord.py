"""TFRecord framing and the `tf.train.Example` message, without importing TensorFlow."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from polytag.support.buckets import Location
from polytag.support.errors import working_on

HEADER_BYTES = 12
FRAME_BYTES = 16


def _example_class() -> Any:
    """Declares tf.train.Example's schema; a map is a repeated pair on the wire."""
    kinds = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def declare(name: str, *fields: tuple[str, Any], repeated: bool = False) -> None:
        declared = schema.message_type.add(name=name)
        label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
        for number, (field, kind) in enumerate(fields, 1):
            typed: dict[str, Any] = {"type_name" if isinstance(kind, str) else "type": kind}
            declared.field.add(name=field, number=number, label=label, **typed)

    declare("Bytes", ("value", kinds.TYPE_BYTES), repeated=True)
    declare("Floats", ("value", kinds.TYPE_FLOAT), repeated=True)
    declare("Ints", ("value", kinds.TYPE_INT64), repeated=True)
    declare("Feature", ("bytes", "Bytes"), ("floats", "Floats"), ("ints", "Ints"))
    declare("Pair", ("key", kinds.TYPE_STRING), ("feature", "Feature"))
    declare("Features", ("pairs", "Pair"), repeated=True)
    declare("Example", ("features", "Features"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


def serialize(features: Mapping[str, tuple[str, Sequence[Any]]]) -> bytes:
    """Encodes {key: (kind, values)}, where kind is "bytes", "floats" or "ints"."""
    example = _Example()
    add = example.features.pairs.add
    for key, (kind, values) in features.items():
        holder = getattr(add(key=key).feature, kind)
        holder.SetInParent()
        holder.value.extend(values)
    return example.SerializeToString()


def deserialize(payload: bytes) -> dict[str, list[Any]]:
    """Decodes an Example into {key: values}. Raises ValueError if it is none."""
    try:
        example = _Example.FromString(payload)
    except message.DecodeError:
        raise ValueError("the record is not a tf.train.Example") from None
    return {
        pair.key: list(
            pair.feature.bytes.value or pair.feature.floats.value or pair.feature.ints.value
        )
        for pair in example.features.pairs
    }


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def write_frame(stream: IO[bytes], payload: bytes) -> None:
    length = struct.pack("<Q", len(payload))
    stream.writelines((length, _checksum(length), payload, _checksum(payload)))


class Frame(NamedTuple):
    """One record of a shard, or with `damage` set, a stretch that could not be read."""

    offset: int
    payload: bytes
    damage: str = ""


def _sound_header(header: bytes) -> bool:
    return len(header) == HEADER_BYTES and _checksum(header[:8]) == header[8:]


def read_frame(stream: IO[bytes]) -> Frame | None:
    """Reads the record at the stream's position; None at the end of the file."""
    offset = stream.tell()
    header = stream.read(HEADER_BYTES)
    if not header:
        return None
    if not _sound_header(header):
        return Frame(offset, b"", "bad record header (damaged, compressed, or not a TFRecord)")
    length = int.from_bytes(header[:8], "little")
    payload = stream.read(min(length, 1 << 31))
    checksum = stream.read(4)
    if len(checksum) < 4:
        return Frame(offset, b"", "the file ends inside a record")
    if checksum != _checksum(payload):
        return Frame(offset, b"", "the record's checksum does not match")
    return Frame(offset, payload)


def _seek_next_header(stream: IO[bytes], position: int) -> None:
    while True:
        stream.seek(position)
        chunk = stream.read(1 << 20)
        found = chunk.find(b"\0\0\0\0", 4)  # The upper half of any possible length.
        while found >= 0:
            if _sound_header(chunk[found - 4 : found + 8]):
                stream.seek(position + found - 4)
                return
            found = chunk.find(b"\0\0\0\0", found + 1)
        if len(chunk) < 1 << 20:
            return
        position += len(chunk) - HEADER_BYTES


def read_frames(path: Location) -> Iterator[Frame]:
    """Yields every record of a shard, carrying on after damage at the next sound header."""
    with working_on(path), path.open("rb") as stream:
        while frame := read_frame(stream):
            yield frame
            if frame.damage:
                _seek_next_header(stream, frame.offset + 1)
