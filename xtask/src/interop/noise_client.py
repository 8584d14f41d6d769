"""A noise-quic client that shares no code with the crate.

It follows docs/noise-quic.md, docs/ratchet.md and docs/custom-handshakes.md, with Noise from the
`noiseprotocol` package. It sends one request in each of the ratchet's first three epochs and prints
the replies. It has just enough QUIC for a loopback link: nothing is acknowledged or sent again.
"""

import argparse
import hashlib
import hmac
import importlib
import os
import socket
from dataclasses import dataclass, field
from typing import Any

from cryptography.hazmat.primitives.asymmetric import x25519
from cryptography.hazmat.primitives.ciphers import Cipher, aead, algorithms, modes

noise: Any = importlib.import_module("noise.connection")  # It has no type annotations.

VERSION = bytes.fromhex("46464e01")
AES, CHACHA = 1, 2
INITIAL, HANDSHAKE = 0, 2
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


@dataclass
class Reader:
    rest: bytes

    def take(self, length: int) -> bytes:
        require(length <= len(self.rest), "the server's bytes end early")
        taken, self.rest = self.rest[:length], self.rest[length:]
        return taken

    def varint(self) -> int:
        first = self.take(1)[0]
        return int.from_bytes(bytes([first & 63]) + self.take((1 << (first >> 6)) - 1), "big")

    def vector(self) -> bytes:
        return self.take(self.varint())


def labelled_hash(label: str, *parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(map(vector, (label.encode(), *parts)))).digest()


def extract(salt: bytes, material: bytes) -> bytes:
    return hmac.digest(salt, material, "sha256")


def expand(secret: bytes, label: str, length: int = 32, prefix: str = "ff1 ") -> bytes:
    name = (prefix + label).encode()
    info = length.to_bytes(2, "big") + bytes([len(name)]) + name + b"\0"
    return hmac.digest(secret, info + b"\1", "sha256")[:length]


def protection_mask(cipher: int, key: bytes, sample: bytes) -> bytes:
    if cipher == AES:
        return Cipher(algorithms.AES(key[:16]), modes.ECB()).encryptor().update(sample)
    return Cipher(algorithms.ChaCha20(key, sample), None).encryptor().update(bytes(5))


class Keys:
    """RFC 9001's keys for one direction."""

    def __init__(self, cipher: int, secret: bytes) -> None:
        size = 16 if cipher == AES else 32
        key = expand(secret, "quic key", size, "tls13 ")
        self.cipher = cipher
        self.aead = aead.AESGCM(key) if cipher == AES else aead.ChaCha20Poly1305(key)
        self.iv = expand(secret, "quic iv", 12, "tls13 ")
        self.header_key = expand(secret, "quic hp", size, "tls13 ")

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


@dataclass
class Quic:
    link: socket.socket
    own_id: bytes = field(default_factory=lambda: os.urandom(ID_LEN))
    peer_id: bytes = field(default_factory=lambda: os.urandom(ID_LEN))
    number: int = 0
    unread: bytes = b""

    def send_message(self, kind: int, keys: Keys, message: bytes) -> None:
        frames = b"\x06\0" + vector(len(message).to_bytes(2, "big") + message)
        header = bytes([0xC3 | kind << 4]) + VERSION + vector(self.peer_id) + vector(self.own_id)
        if kind == INITIAL:
            header, frames = header + vector(b""), frames.ljust(1160, b"\0")
        self.number += 1
        header += varint(4 + len(frames) + 16) + self.number.to_bytes(4, "big")
        body = keys.aead.encrypt(keys.nonce(self.number), frames, header)
        self.link.send(keys.protect(header, body))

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
        while True:
            kind, packet, number_at = self.next_packet()
            if kind == wanted:
                header, number, body = keys.unprotect(packet, number_at)
                data = read_frames(keys.aead.decrypt(keys.nonce(number), body, header))
                if None in data:
                    reader = Reader(data[None])
                    return reader.take(int.from_bytes(reader.take(2), "big"))

    def request(self, ratchet: Ratchet, stream: int, request: bytes) -> bytes:
        self.number += 1
        header = b"\x43" + self.peer_id + self.number.to_bytes(4, "big")
        self.link.send(
            ratchet.seal(header, self.number, b"\x0b" + varint(stream) + vector(request))
        )
        while True:
            kind, packet, _ = self.next_packet()
            if kind is None and (reply := read_frames(ratchet.open(packet)).get(stream)):
                return reply


def read_frames(frames: bytes) -> dict[int | None, bytes]:
    """The data of each stream, and under None that of the CRYPTO frame."""
    reader = Reader(frames)
    data: dict[int | None, bytes] = {}
    while reader.rest:
        kind = reader.varint()
        if kind in (2, 3):
            ranges = [reader.varint() for _ in range(4)][2]
            for _ in range(2 * ranges + 3 * (kind & 1)):
                reader.varint()
        elif kind == 6:
            reader.varint()
            data[None] = reader.vector()
        elif kind == 7:
            reader.vector()
        elif 8 <= kind <= 15:
            stream, _ = reader.varint(), reader.varint() if kind & 4 else 0
            data[stream] = reader.vector() if kind & 2 else reader.take(len(reader.rest))
        elif kind == 0x18:
            _ = reader.varint(), reader.varint(), reader.vector(), reader.take(16)
        else:
            require(kind in (0, 1, 0x1E), f"frame {kind:#x} came, and then {reader.rest!r}")
    return data


def start_noise(pattern: str, prologue: bytes, remote: bytes, local: bytes | None) -> Any:
    state = noise.NoiseConnection.from_name(f"Noise_{pattern}_25519_AESGCM_SHA256".encode())
    state.set_as_initiator()
    state.set_prologue(prologue)
    state.set_keypair_from_public_bytes(noise.Keypair.REMOTE_STATIC, remote)
    if local is not None:
        state.set_keypair_from_private_bytes(noise.Keypair.STATIC, local)
    state.start_handshake()
    return state


def make_route(args: argparse.Namespace, tie: bytes | None) -> bytes:
    hint = labelled_hash("noise-quic key hint", args.server_key, args.server_id or b"")[:4]
    route = vector(args.name.encode()) + vector(hint)
    if tie is None:
        return route
    sealer = start_noise("N", vector(b"noise-quic front") + VERSION, args.front_key, None)
    return bytes(sealer.write_message(tie + route.ljust(290, b"\0")))


def connect(quic: Quic, args: argparse.Namespace) -> Ratchet:
    initial = extract(labelled_hash("firstflight initial salt", VERSION)[:20], quic.peer_id)
    ours, theirs = (expand(initial, label, 32, "tls13 ") for label in ("client in", "server in"))
    window = vector(varint(10_000))
    parameters = b"\x0f" + vector(quic.own_id) + b"\x04" + window + b"\x05" + window

    tie = None if args.front_key is None else os.urandom(32)
    route = make_route(args, tie)
    prologue = vector(b"noise-quic") + VERSION + vector(route) + option(tie) + option(args.server_id)
    state = start_noise("IK", prologue, args.server_key, args.key)
    offer = vector(parameters) + b"\1" + vector(b"interop") + bytes([args.cipher]) + option(args.id)
    first = bytes(state.write_message(offer))
    hello = bytes([args.front_key is not None]) + vector(route) + b"\1" + vector(first)
    quic.send_message(INITIAL, Keys(AES, ours), hello)

    reply = quic.receive_message(INITIAL, Keys(AES, theirs))
    require(reply[0] == 0, "the server answered a message that was not sent")
    answer = Reader(bytes(state.read_message(reply[1:])))
    answer.vector()
    require(answer.take(1) + answer.vector() == b"\1interop", "the server chose another ALPN")
    cipher = answer.take(1)[0]
    require(cipher in (args.cipher, CHACHA), "the server chose a cipher that is not allowed")
    split = (
        state.noise_protocol.cipher_state_encrypt.k + state.noise_protocol.cipher_state_decrypt.k
    )
    root = extract(state.get_handshake_hash(), split)

    confirmation = quic.receive_message(HANDSHAKE, Keys(cipher, expand(root, "server handshake")))
    require(confirmation == expand(root, "server confirmation"), "the confirmation is wrong")
    keys = Keys(cipher, expand(root, "client handshake"))
    quic.send_message(HANDSHAKE, keys, expand(root, "client confirmation"))
    return Ratchet(cipher, expand(root, "client traffic"), expand(root, "server traffic"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--name", required=True)
    parser.add_argument("--cipher", type=int, default=AES)
    parser.add_argument("--key", type=bytes.fromhex, default=bytes(32))
    for name in ("--server-key", "--server-id", "--front-key", "--id"):
        parser.add_argument(name, type=bytes.fromhex)
    args = parser.parse_args()

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as link:
        link.settimeout(20)
        link.connect(("127.0.0.1", args.port))
        quic = Quic(link)
        ratchet = connect(quic, args)
        for epoch in range(3):
            ratchet.offer = x25519.X25519PrivateKey.generate()
            print(quic.request(ratchet, 4 * epoch, b"ping").decode())


if __name__ == "__main__":
    main()
