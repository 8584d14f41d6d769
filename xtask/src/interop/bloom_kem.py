"""Encapsulation for bloom-kem, from docs/bloom-kem.md, on py_ecc. It is not constant time."""

import hashlib
import importlib
import os
from dataclasses import dataclass
from functools import reduce
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from small_quic import Reader, require

# py_ecc's annotations do not cover its own arithmetic.
curve: Any = importlib.import_module("py_ecc.optimized_bls12_381")
points: Any = importlib.import_module("py_ecc.bls.g2_primitives")

ORDER: int = curve.curve_order
MODULUS: int = curve.field_modulus


def digest(name: str, *inputs: bytes) -> bytes:
    parts = (f"bloom-kem 1 {name}".encode(), *inputs)
    return hashlib.sha512(b"".join(len(part).to_bytes(8, "big") + part for part in parts)).digest()


def scalar(wide: bytes) -> int:
    return int.from_bytes(wide, "big") % ORDER


def read_gt(reader: Reader) -> Any:
    """py_ecc's Fq12 has the powers of W for its basis, and there i = W^6 - 1."""
    c = [0] * 12
    for power in (0, 2, 4):
        real, imaginary = reader.integer(48), reader.integer(48)
        require(max(real, imaginary) < MODULUS, "a field element is too large")
        c[power], c[power + 6] = real - imaginary, imaginary
    w = curve.FQ12([0, 1] + [0] * 10)
    return (curve.FQ12(c) + w) / (curve.FQ12(c) - w)


def gt_bytes(element: Any) -> bytes:
    c = [int(coefficient) for coefficient in element.coeffs]
    parts = (part for power in range(6) for part in (c[power] + c[power + 6], c[power + 6]))
    return b"".join((part % MODULUS).to_bytes(48, "big") for part in parts)


@dataclass
class PublicKey:
    id: bytes
    k: int
    s: int
    w: Any
    v: Any
    h: list[Any]

    @staticmethod
    def read(encoded: bytes) -> "PublicKey":
        reader = Reader(encoded)
        require(reader.integer(1) == 1, "the KEM key has another version")
        k, s = reader.integer(1), reader.integer(4)
        w, v = points.pubkey_to_G1(reader.take(48)), read_gt(reader)
        h = [points.signature_to_G2(reader.take(96)) for _ in range(k + 2)]
        require(not reader.rest, "the KEM key is too long")
        for point in (w, *h):
            require(not curve.is_inf(point) and points.subgroup_check(point), "a point is bad")
        require(v != curve.FQ12.one() and v**ORDER == curve.FQ12.one(), "v has another order")
        return PublicKey(digest("id", encoded)[:32], k, s, w, v, h)

    def polynomial(self, tag: bytes) -> list[int]:
        """The coefficients of P, the constant first."""
        coefficients = [1, scalar(digest("tag", tag))]
        for segment in range(self.k):
            x = int.from_bytes(digest("index", self.id, tag, bytes([segment]))[:16], "big")
            a = scalar(digest("slot", (segment * self.s + x % self.s).to_bytes(8, "big")))
            pairs = zip([*coefficients, 0], [0, *coefficients], strict=True)
            coefficients = [(same + a * lower) % ORDER for same, lower in pairs]
        return coefficients

    def encapsulate(self, associated: bytes) -> tuple[bytes, bytes]:
        """The ciphertext and the shared key."""
        signer, t = Ed25519PrivateKey.generate(), scalar(os.urandom(64))
        tag = signer.public_key().public_bytes_raw()
        terms = zip(self.h, self.polynomial(tag), strict=True)
        c1 = curve.multiply(self.w, -t % ORDER)
        c2 = reduce(curve.add, (curve.multiply(h, t * p % ORDER) for h, p in terms))
        signed: bytes = b"\1" + points.G1_to_pubkey(c1) + points.G2_to_signature(c2) + tag
        message = digest("sign", signed, associated)[:32]
        ciphertext = signed + signer.sign(message)
        return ciphertext, digest("key", self.id, gt_bytes(self.v**t), ciphertext, message)[:32]
