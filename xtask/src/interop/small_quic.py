"""The part of a client that every handshake shares, from docs/custom-handshakes.md and ratchet.md.

It has just enough QUIC for a loopback link: nothing is acknowledged, reordered or sent again.
"""

import hashlib
import hmac
import os
import socket
from collections import defaultdict

from cryptography.hazmat.primitives.asymmetric import x25519
from cryptography.hazmat.primitives.ciphers import Cipher, aead, algorithms, modes

AES, CHACHA = 1, 2
INITIAL, EARLY, HANDSHAKE = 0, 1, 2
HAS_SHARE, HAS_YOURS = 4, 8
ID_LEN = 8


def varint(value: int) -> bytes:
    return bytes([value]) if value < 64 else (0x4000 | value).to_bytes(2, "big")


def vector(data: bytes) -> bytes:
    return varint(len(data)) + data


def option(data: bytes | None) -> bytes:
    return b"\0" if data is None else b"\1" + data


def xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=False))


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise SystemExit(failure)


class Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = data

    def take(self, length: int) -> bytes:
        require(length <= len(self.rest), "the server's bytes end early")
        taken, self.rest = self.rest[:length], self.rest[length:]
        return taken

    def integer(self, length: int) -> int:
        return int.from_bytes(self.take(length), "big")

    def flag(self) -> bool:
        value = self.integer(1)
        require(value < 2, "a flag is neither 0 nor 1")
        return value == 1

    def varint(self) -> int:
        first = self.take(1)[0]
        return int.from_bytes(bytes([first & 63]) + self.take((1 << (first >> 6)) - 1), "big")

    def vector(self) -> bytes:
        return self.take(self.varint())


def labelled_hash(label: str, *parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(map(vector, (label.encode(), *parts)))).digest()


def extract(salt: bytes, material: bytes) -> bytes:
    return hmac.digest(salt, material, "sha256")


def expand(
    secret: bytes, label: str, context: bytes = b"", *, length: int = 32, prefix: str = "ff1 "
) -> bytes:
    name = (prefix + label).encode()
    info = length.to_bytes(2, "big") + bytes([len(name)]) + name + bytes([len(context)]) + context
    return hmac.digest(secret, info + b"\1", "sha256")[:length]


def protection_mask(cipher: int, key: bytes, sample: bytes) -> bytes:
    if cipher == AES:
        return Cipher(algorithms.AES(key[:16]), modes.ECB()).encryptor().update(sample)
    return Cipher(algorithms.ChaCha20(key, sample), None).encryptor().update(bytes(5))


class Keys:
    """RFC 9001's keys for one direction."""

    def __init__(self, cipher: int, secret: bytes) -> None:
        size = 16 if cipher == AES else 32
        key = expand(secret, "quic key", length=size, prefix="tls13 ")
        self.cipher = cipher
        self.aead = aead.AESGCM(key) if cipher == AES else aead.ChaCha20Poly1305(key)
        self.iv = expand(secret, "quic iv", length=12, prefix="tls13 ")
        self.header_key = expand(secret, "quic hp", length=size, prefix="tls13 ")

    def nonce(self, number: int, control: int = 0) -> bytes:
        return xor(self.iv, (control << 64 | number).to_bytes(12, "big"))

    def mask(self, packet: bytes, number_at: int) -> tuple[int, bytes]:
        sample = packet[number_at + 4 : number_at + 20]
        mask = protection_mask(self.cipher, self.header_key, sample)
        return mask[0] & (0x0F if packet[0] & 0x80 else 0x1F), mask[1:5]

    def protect(self, header: bytes, body: bytes) -> bytes:
        """Masks a header that ends in a 4-byte packet number."""
        first, mask = self.mask(header + body, len(header) - 4)
        return bytes([header[0] ^ first]) + header[1:-4] + xor(header[-4:], mask) + body

    def unprotect(self, packet: bytes, number_at: int) -> tuple[bytes, int, bytes]:
        first, mask = self.mask(packet, number_at)
        first ^= packet[0]
        end = number_at + 1 + (first & 3)
        number = xor(packet[number_at:end], mask)
        header = bytes([first]) + packet[1:number_at] + number
        return header, int.from_bytes(number, "big"), packet[end:]


class Ratchet:
    """The client's side, which starts every step itself and erases nothing."""

    def __init__(self, cipher: int, client: bytes, server: bytes) -> None:
        self.cipher = cipher
        self.chain = extract(b"firstflight ratchet", client + server)
        self.mask_key = expand(self.chain, "ratchet mask")
        self.epochs = [(Keys(cipher, client), Keys(cipher, server))]
        self.offer: x25519.X25519PrivateKey | None = None

    def seal(self, header: bytes, number: int, frames: bytes) -> bytes:
        control = (len(self.epochs) - 1) % 4 | (HAS_SHARE if self.offer else 0)
        share = self.offer.public_key().public_bytes_raw() if self.offer else bytes(32)
        keys = self.epochs[-1][0]
        body = keys.aead.encrypt(keys.nonce(number, control), frames + share, header)
        control ^= protection_mask(self.cipher, self.mask_key, body[-16:])[0]
        return self.epochs[0][0].protect(header, body + bytes([control]))

    def open(self, packet: bytes) -> bytes:
        header, number, body = self.epochs[0][1].unprotect(packet, 1 + ID_LEN)
        control = body[-1] ^ protection_mask(self.cipher, self.mask_key, body[-17:-1])[0]
        keys = self.epochs[control & 3][1]
        text = keys.aead.decrypt(keys.nonce(number, control), body[:-1], header)
        if self.offer and control == (len(self.epochs) - 1) | HAS_SHARE | HAS_YOURS:
            shared = self.offer.exchange(x25519.X25519PublicKey.from_public_bytes(text[-32:]))
            step = extract(self.chain, shared)
            self.chain, self.offer = expand(step, "ratchet chain"), None
            client, server = expand(step, "ratchet client"), expand(step, "ratchet server")
            self.epochs.append((Keys(self.cipher, client), Keys(self.cipher, server)))
        return text[:-32]


class Quic:
    """One connection to a port on this machine."""

    def __init__(self, version: bytes, port: int) -> None:
        self.link = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.link.settimeout(60)
        self.link.connect(("127.0.0.1", port))
        self.version = version
        self.own_id, self.peer_id = os.urandom(ID_LEN), os.urandom(ID_LEN)
        initial = extract(labelled_hash("firstflight initial salt", version)[:20], self.peer_id)
        self.client_initial = Keys(AES, expand(initial, "client in", prefix="tls13 "))
        self.server_initial = Keys(AES, expand(initial, "server in", prefix="tls13 "))
        self.number = 0
        self.unread = b""
        self.crypto = b""
        self.streams: dict[int, bytes] = defaultdict(bytes)
        self.finished: set[int] = set()

    def parameters(self) -> bytes:
        window = vector(varint(10_000))
        return b"\x0f" + vector(self.own_id) + b"\x04" + window + b"\x05" + window

    def long_packet(self, kind: int, keys: Keys, frames: bytes) -> bytes:
        header = bytes([0xC3 | kind << 4]) + self.version
        header += vector(self.peer_id) + vector(self.own_id)
        header += vector(b"") if kind == INITIAL else b""
        self.number += 1
        header += varint(4 + len(frames) + 16) + self.number.to_bytes(4, "big")
        return keys.protect(header, keys.aead.encrypt(keys.nonce(self.number), frames, header))

    def send_hello(self, hello: bytes, early: bytes = b"") -> None:
        """Sends one datagram: an Initial packet, and the 0-RTT packet `early` if there is one."""
        frames = crypto_frame(hello).ljust(1160 - len(early), b"\0")
        self.link.send(self.long_packet(INITIAL, self.client_initial, frames) + early)

    def send_last_message(self, keys: Keys, message: bytes) -> None:
        self.link.send(self.long_packet(HANDSHAKE, keys, crypto_frame(message)))

    def next_packet(self) -> tuple[int | None, bytes, int]:
        """The kind of a long packet or None, the packet, and where its number starts."""
        datagram = self.unread or self.link.recv(65536)
        if not datagram[0] & 0x80:
            self.unread = b""
            return None, datagram, 1 + ID_LEN
        kind, reader = datagram[0] >> 4 & 3, Reader(datagram[5:])
        reader.vector()
        self.peer_id = reader.vector()
        if kind == INITIAL:
            reader.vector()
        length = len(reader.vector())
        self.unread = reader.rest
        end = len(datagram) - len(reader.rest)
        return kind, datagram[:end], end - length

    def receive_message(self, wanted: int, keys: Keys) -> bytes:
        self.crypto = b""
        while len(self.crypto) < 2 + int.from_bytes(self.crypto[:2], "big"):
            kind, packet, number_at = self.next_packet()
            if kind == wanted:
                header, number, body = keys.unprotect(packet, number_at)
                self.read_frames(keys.aead.decrypt(keys.nonce(number), body, header))
        return self.crypto[2:]

    def receive_reply(self, ratchet: Ratchet, stream: int) -> bytes:
        while stream not in self.finished:
            kind, packet, _ = self.next_packet()
            if kind is None:
                self.read_frames(ratchet.open(packet))
        return self.streams[stream]

    def request(self, ratchet: Ratchet, stream: int, request: bytes) -> bytes:
        self.number += 1
        header = b"\x43" + self.peer_id + self.number.to_bytes(4, "big")
        self.link.send(ratchet.seal(header, self.number, stream_frame(stream, request)))
        return self.receive_reply(ratchet, stream)

    def read_frames(self, frames: bytes) -> None:
        reader = Reader(frames)
        while reader.rest:
            kind = reader.varint()
            if kind in (2, 3):
                ranges = [reader.varint() for _ in range(4)][2]
                for _ in range(2 * ranges + 3 * (kind & 1)):
                    reader.varint()
            elif kind == 6:
                self.crypto = placed(self.crypto, reader.varint(), reader.vector())
            elif kind == 7:
                reader.vector()
            elif 8 <= kind <= 15:
                stream, offset = reader.varint(), reader.varint() if kind & 4 else 0
                data = reader.vector() if kind & 2 else reader.take(len(reader.rest))
                self.streams[stream] = placed(self.streams[stream], offset, data)
                if kind & 1:
                    self.finished.add(stream)
            elif kind in (0x10, 0x12, 0x13):
                reader.varint()
            elif kind == 0x18:
                _ = reader.varint(), reader.varint(), reader.vector(), reader.take(16)
            else:
                require(kind in (0, 1, 0x1E), f"frame {kind:#x} came, and then {reader.rest!r}")


def crypto_frame(message: bytes) -> bytes:
    return b"\x06\0" + vector(len(message).to_bytes(2, "big") + message)


def stream_frame(stream: int, data: bytes) -> bytes:
    """All of a stream's data, and its end."""
    return b"\x0b" + varint(stream) + vector(data)


def placed(held: bytes, offset: int, data: bytes) -> bytes:
    require(offset <= len(held), "a packet was lost")
    return held + data[len(held) - offset :]
