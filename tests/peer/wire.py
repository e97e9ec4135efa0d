"""Keys, signatures and subjects, as docs/reference/protocol.md gives them."""

import base64
import binascii
import hashlib
import string
from pathlib import Path
from typing import Any

import msgpack
import tomllib
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

FRAME = b"muster/frame/1"
RECORD = b"muster/record/1"
PLAIN = frozenset((string.ascii_letters + string.digits + "_-").encode())


class Refused(Exception):
    """A message that must not be acted on. Its argument is the dead letter's cause."""


def token(name: str) -> str:
    return "".join(chr(byte) if byte in PLAIN else f"%{byte:02X}" for byte in name.encode())


def crc(raw: bytes) -> bytes:
    return binascii.crc_hqx(raw, 0).to_bytes(2, "little")


def decode_nkey(text: str, prefix: int) -> bytes:
    raw = base64.b32decode(text + "=" * (-len(text) % 8))
    if crc(raw[:-2]) != raw[-2:]:
        raise ValueError("the nkey's checksum is wrong")
    return raw[prefix:-2]


def signed_part(tag: bytes, subject: str, content: bytes, path: bytes = b"") -> bytes:
    whole = b"\0".join([tag, subject.encode(), content])
    if not path:
        return whole
    node = hashlib.sha256(b"\0" + whole).digest()
    for start in range(0, len(path), 32):
        node = hashlib.sha256(b"".join([b"\1", *sorted([node, path[start : start + 32]])])).digest()
    return b"muster/tree/1\0" + node


class Identity:
    """One signer, and the keys that it trusts."""

    def __init__(self, name: str, key_file: Path, identities: Path) -> None:
        self.name = name
        self.key = SigningKey(decode_nkey(key_file.read_text().strip(), 2))
        public = b"\xa0" + bytes(self.key.verify_key)
        self.public = base64.b32encode(public + crc(public)).decode().rstrip("=")
        self.trusted = tomllib.loads(identities.read_text())["identities"]

    def seal(self, tag: bytes, subject: str, value: Any) -> bytes:
        content = msgpack.packb(value)
        signature = self.key.sign(signed_part(tag, subject, content)).signature
        return bytes(msgpack.packb({"signer": self.name, "key": self.public, "signature": signature, "bytes": content}))

    def open(self, tag: bytes, subject: str, payload: bytes) -> tuple[str, Any]:
        """Returns the signer and what it signed."""
        try:
            sealed = msgpack.unpackb(payload)
            signer, key, signature, content = (sealed[name] for name in ("signer", "key", "signature", "bytes"))
        except (ValueError, KeyError, TypeError) as error:
            raise Refused("unsigned") from error
        if key not in self.trusted.get(signer, {}).get("keys", []):
            raise Refused("unknown_key")
        try:
            VerifyKey(decode_nkey(key, 1)).verify(
                signed_part(tag, subject, content, sealed.get("path", b"")), signature
            )
        except BadSignatureError as error:
            raise Refused("forged") from error
        return signer, msgpack.unpackb(content)
