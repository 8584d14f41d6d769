"""The encapsulating half of the KEM, from docs/bloom-kem.md. Nothing here is constant-time."""

import hashlib
import importlib
from collections.abc import Callable
from functools import reduce
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ed25519
from small_quic import Reader, require

# py_ecc is not installed where the types are checked.
curve: Any = importlib.import_module("py_ecc.optimized_bls12_381")
encoding: Any = importlib.import_module("py_ecc.bls.g2_primitives")

VERSION = b"\1"
ORDER: int = curve.curve_order
MODULUS: int = curve.field_modulus
W = curve.FQ12([0, 1] + [0] * 10)


def digest(name: str, *inputs: bytes) -> bytes:
    parts = (f"bloom-kem 1 {name}".encode(), *inputs)
    return hashlib.sha512(b"".join(len(part).to_bytes(8, "big") + part for part in parts)).digest()


def scalar(wide: bytes) -> int:
    return int.from_bytes(wide, "big") % ORDER


def checked(point: Any) -> Any:
    has_order_r = not curve.is_inf(point) and curve.is_inf(curve.multiply(point, ORDER))
    require(has_order_r, "a point of the KEM key does not have order r")
    return point


# py_ecc writes Fq¹² in powers of W alone. There W⁶ = 1 + i, so a + b·i is (a − b) + b·W⁶.
def read_gt(reader: Reader) -> Any:
    coefficients = [0] * 12
    for power in (0, 2, 4):
        real, imaginary = reader.integer(48), reader.integer(48)
        require(max(real, imaginary) < MODULUS, "a field element of the KEM key is too large")
        coefficients[power], coefficients[power + 6] = real - imaginary, imaginary
    c = curve.FQ12(coefficients)
    v = (c + W) / (c - W)  # This is never 1.
    require(v**ORDER == curve.FQ12.one(), "v does not have order r")
    return v


def gt_bytes(element: Any) -> bytes:
    coefficients = [int(coefficient) for coefficient in element.coeffs]
    return b"".join(
        ((low + high) % MODULUS).to_bytes(48, "big") + high.to_bytes(48, "big")
        for low, high in zip(coefficients[:6], coefficients[6:], strict=True)
    )


def times_factor(polynomial: list[int], a: int) -> list[int]:
    """Multiplies by 1 + aX. The constant coefficient comes first."""
    pairs = zip([*polynomial, 0], [0, *polynomial], strict=True)
    return [(same + a * lower) % ORDER for same, lower in pairs]


class PublicKey:
    def __init__(self, data: bytes) -> None:
        reader = Reader(data)
        require(reader.take(1) == VERSION, "the KEM key has an unknown version")
        self.id = digest("id", data)[:32]
        self.k, self.s = reader.integer(1), reader.integer(4)
        in_bounds = 1 <= self.k <= 32 and self.s >= 2 and self.k * self.s <= 2**30
        require(in_bounds, "the KEM key's parameters are out of bounds")
        self.w = checked(encoding.pubkey_to_G1(reader.take(48)))
        self.v = read_gt(reader)
        self.h = [checked(encoding.signature_to_G2(reader.take(96))) for _ in range(self.k + 2)]
        require(not reader.rest, "bytes follow the KEM key")

    def slots(self, tag: bytes) -> list[int]:
        hashes = (digest("index", self.id, tag, bytes([j])) for j in range(self.k))
        return [j * self.s + int.from_bytes(x[:16], "big") % self.s for j, x in enumerate(hashes)]

    def encapsulate(self, associated: bytes, random: Callable[[int], bytes]) -> tuple[bytes, bytes]:
        """The ciphertext and the shared key."""
        signer = ed25519.Ed25519PrivateKey.from_private_bytes(random(32))
        tag, t = signer.public_key().public_bytes_raw(), scalar(random(64))
        factors = [digest("slot", slot.to_bytes(8, "big")) for slot in self.slots(tag)]
        exponents = reduce(times_factor, map(scalar, [digest("tag", tag), *factors]), [t])

        c1 = curve.multiply(self.w, -t % ORDER)
        c2 = reduce(curve.add, map(curve.multiply, self.h, exponents))
        body: bytes = VERSION + encoding.G1_to_pubkey(c1) + encoding.G2_to_signature(c2) + tag
        message = digest("sign", body, associated)[:32]
        ciphertext = body + signer.sign(message)
        return ciphertext, digest("key", self.id, gt_bytes(self.v**t), ciphertext, message)[:32]
