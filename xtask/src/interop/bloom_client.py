"""A bloom-quic client that shares no code with the crates, from docs/bloom-quic.md.

It verifies a record, and makes two connections: a first contact, and one with the ticket from that.
Each carries a call in its first datagram, whose reply is read before anything else is sent, and a
second call after the handshake. It prints the four replies.
"""

import argparse
import hmac
import time
from dataclasses import dataclass

from bloom_kem import PublicKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from service_record import Record, in_context, read_chain, verify
from small_quic import (
    EARLY,
    HANDSHAKE,
    INITIAL,
    Keys,
    Quic,
    Ratchet,
    Reader,
    expand,
    extract,
    labelled_hash,
    option,
    require,
    stream_frame,
    vector,
)

VERSION = bytes.fromhex("46464201")
ALPN = b"firstflight/1"
KEM_OFFER, TICKET_OFFER = b"\1", b"\2"


def transcript(*messages: bytes) -> bytes:
    return labelled_hash("bloom-quic", VERSION, *messages)


def finished(secret: bytes, *messages: bytes) -> bytes:
    return hmac.digest(expand(secret, "bloom finished"), transcript(*messages), "sha256")


def agree(ours: X25519PrivateKey, theirs: bytes) -> bytes:
    return ours.exchange(X25519PublicKey.from_public_bytes(theirs))


def show(reply: bytes) -> None:
    require(reply[:1] == b"\0", f"the call failed: {reply!r}")
    print(reply[1:].decode())


@dataclass
class Ticket:
    name: bytes
    secret: bytes


class Client:
    def __init__(self, record: Record, cipher: int, identity: Ed25519PrivateKey | None) -> None:
        require(ALPN in record.alpns, "the server takes no calls")
        self.record, self.cipher, self.identity = record, cipher, identity
        self.key_id = labelled_hash("bloom-quic key id", record.sections[VERSION])[:16]
        section = Reader(record.sections[VERSION])
        self.kem, self.semi_static = PublicKey.read(section.vector()), section.take(32)

    def hello(self, quic: Quic, x: X25519PrivateKey, ticket: Ticket | None) -> tuple[bytes, bytes]:
        """The Hello, and the secret `early`."""
        hello = bytes([self.cipher]) + x.public_key().public_bytes_raw() + option(None)
        hello += vector(quic.parameters()) + b"\1" + vector(ALPN)
        hello += option(self.key_id) + vector(b"")
        if ticket:
            hello, material = hello + TICKET_OFFER + ticket.name, ticket.secret
        else:
            hello += KEM_OFFER + self.key_id + option(None)
            ciphertext, key = self.kem.encapsulate(hello)
            hello, material = hello + ciphertext, key + agree(x, self.semi_static)
        server, node = self.record.identity, self.record.node
        binding = labelled_hash("bloom-quic offer", VERSION, server, node, hello)
        early = extract(binding, material)

        proof = None
        if self.identity and not ticket:
            proof = self.identity.public_key().public_bytes_raw()
            proof += self.identity.sign(in_context("bloom-quic client offer", binding))
        keys = Keys(self.cipher, expand(early, "bloom sealed"))
        part = int(time.time()).to_bytes(8, "big") + option(proof)
        return hello + vector(keys.aead.encrypt(keys.nonce(0), part, b"")), early

    def check_answer(self, secret: bytes, hello: bytes, reply: bytes, answer: bytes) -> bytes:
        """Requires an accepted offer at the record's node, and returns the ticket's name."""
        require(answer[-32:] == finished(secret, hello, reply, answer[:-32]), "the MAC is wrong")
        fields = Reader(answer[:-96])
        require(fields.take(2) == option(b"\0"), "the verdict is not `accepted`")
        _parameters = fields.vector()
        require(fields.take(1) + fields.vector() == b"\1" + ALPN, "the ALPN is another")
        key, _ = read_chain(fields, self.record.identity)
        signed = transcript(hello, reply, answer[:-96])
        verify(key, "bloom-quic server handshake", signed, answer[-96:-32])
        is_same = (key, fields.take(16)) == (self.record.signing_key, self.record.node)
        require(is_same, "another node answered")
        _time = fields.integer(8)
        if fields.flag():
            Record.verify(fields.vector(), self.record.identity)
        require(fields.flag(), "no ticket came")
        name, _lifetime = fields.take(16), fields.varint()
        require(not fields.rest, "the Answer is too long")
        return name

    def connect(self, ticket: Ticket | None) -> Ticket:
        quic, x = Quic(VERSION, self.record.ports[0]), X25519PrivateKey.generate()
        hello, early = self.hello(quic, x, ticket)
        keys = Keys(self.cipher, expand(early, "bloom c early", transcript(hello)))
        quic.send_hello(hello, quic.long_packet(EARLY, keys, stream_frame(0, b"first")))

        reply = quic.receive_message(INITIAL, quic.server_initial)
        require(reply[32:] == option(None) + b"\1", "the offer was not accepted")
        handshake = extract(expand(early, "bloom derived"), agree(x, reply[:32]))
        c_hs, s_hs = (
            expand(handshake, label, transcript(hello, reply))
            for label in ("bloom c hs", "bloom s hs")
        )
        answer = quic.receive_message(HANDSHAKE, Keys(self.cipher, s_hs))
        name = self.check_answer(s_hs, hello, reply, answer)
        c_ap, s_ap, resumption = (
            expand(expand(handshake, "bloom master"), label, transcript(hello, reply, answer))
            for label in ("bloom c ap", "bloom s ap", "bloom ticket")
        )
        ratchet = Ratchet(self.cipher, c_ap, s_ap)
        show(quic.receive_reply(ratchet, 0))

        finish = option(None)
        finish += finished(c_hs, hello, reply, answer, finish)
        quic.send_last_message(Keys(self.cipher, c_hs), finish)
        show(quic.request(ratchet, 4, b"second"))
        return Ticket(name, resumption)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", type=bytes.fromhex, required=True)
    parser.add_argument("--record", type=bytes.fromhex, required=True)
    parser.add_argument("--cipher", type=int, required=True)
    parser.add_argument("--seed", type=bytes.fromhex, help="of the client's identity")
    args = parser.parse_args()

    identity = Ed25519PrivateKey.from_private_bytes(args.seed) if args.seed else None
    client = Client(Record.verify(args.record, args.id), args.cipher, identity)
    client.connect(client.connect(None))


if __name__ == "__main__":
    main()
