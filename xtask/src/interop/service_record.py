"""Reads and verifies chains and service records, from docs/records.md."""

import time
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from small_quic import Reader, require


def in_context(context: str, message: bytes) -> bytes:
    """The bytes that a signature under `context` covers."""
    return b"firstflight\1" + len(context).to_bytes(8, "big") + context.encode() + message


def verify(key: bytes, context: str, message: bytes, signature: bytes) -> None:
    try:
        Ed25519PublicKey.from_public_bytes(key).verify(signature, in_context(context, message))
    except InvalidSignature:
        raise SystemExit(f"the signature of the {context} is wrong") from None


def read_period(reader: Reader) -> range:
    period = range(reader.integer(8), reader.integer(8))
    require(int(time.time()) in period, "a period has not begun, or is over")
    return period


def read_chain(reader: Reader, trusted: bytes) -> tuple[bytes, range | None]:
    """The key that signs for `trusted`, and for how long if it is a node's."""
    if not reader.flag():
        require(reader.take(32) == trusted, "the chain is another identity's")
        return trusted, None
    signed = reader.take(81)
    verify(trusted, "delegation", signed, reader.take(64))
    fields = Reader(signed)
    require(fields.take(33) == b"\1" + trusted, "the delegation is another identity's")
    return fields.take(32), read_period(fields)


@dataclass
class Record:
    identity: bytes
    signing_key: bytes
    node: bytes
    ports: list[int]
    alpns: list[bytes]
    sections: dict[bytes, bytes]

    @staticmethod
    def verify(encoded: bytes, trusted: bytes) -> "Record":
        reader = Reader(encoded[:-64])
        require(reader.integer(1) == 1, "the record has another format")
        key, delegated = read_chain(reader, trusted)
        verify(key, "service record", encoded[:-64], encoded[-64:])
        node, _serial, period = reader.take(16), reader.integer(8), read_period(reader)
        is_within = delegated is None or (period[0] in delegated and period[-1] in delegated)
        require(is_within, "the record outlasts its delegation")
        addresses = [(reader.vector(), reader.integer(2)) for _ in range(reader.varint())]
        alpns = [reader.vector() for _ in range(reader.varint())]
        _limits = [reader.varint() for _ in range(7)]
        sections = {reader.take(4): reader.vector() for _ in range(reader.varint())}
        _certificates = [reader.vector() for _ in range(reader.varint())]
        require(not reader.rest, "the record is too long")
        return Record(trusted, key, node, [port for _, port in addresses], alpns, sections)
