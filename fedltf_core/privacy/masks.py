"""The masks of a secure sum, and the Shamir shares of their seeds.

Masks come from AES-256 in counter mode, under keys from X25519 and HKDF.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedltf_core.privacy.signing import transcript

_CHUNK_BYTES = 1 << 18  # It stays in the processor's cache.
SEED_BYTES = 16  # What pycryptodome's field holds.
_NONCE_BYTES = 12


class Words(NamedTuple):
    """An encoded vector. Each part is flat, and adds up modulo its word's range."""

    narrow: NDArray[np.uint32]
    wide: NDArray[np.uint64]


def derive_key(secret: bytes, purpose: str, *context: bytes | str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=transcript(purpose, *context)).derive(secret)


def own_mask_key(seed: bytes) -> bytes:
    return derive_key(seed, "own mask")


def apply_mask(words: Words, key: bytes, *, subtract: bool = False) -> None:
    """Add the key's stream to the words, in place. A key serves one vector, so needs no nonce."""
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    zeros, operation = memoryview(bytes(_CHUNK_BYTES)), np.subtract if subtract else np.add
    part: NDArray[Any]
    for part in words:
        at_once = _CHUNK_BYTES // part.itemsize
        for start in range(0, len(part), at_once):
            chunk = part[start : start + at_once]
            mask = np.frombuffer(stream.update(zeros[: chunk.nbytes]), f"<u{part.itemsize}")
            operation(chunk, mask, out=chunk)


def majority(sites: int) -> int:
    return sites // 2 + 1


def split_seed(seed: bytes, sites: Sequence[str]) -> dict[str, bytes]:
    """Return a share for each site. Those of a majority give the seed, and fewer tell nothing."""
    shares = Shamir.split(majority(len(sites)), len(sites), seed, ssss=False)
    return {site: share for site, (_, share) in zip(sorted(sites), shares, strict=True)}


def recover_seed(shares: Mapping[str, bytes], sites: Sequence[str]) -> bytes:
    """Undo `split_seed`, from the shares of a majority of the sites, by holder."""
    numbered = [(n, shares[site]) for n, site in enumerate(sorted(sites), 1) if site in shares]
    if len(numbered) < (needed := majority(len(sites))):
        raise ValueError(f"a seed needs {needed} shares, not {len(numbered)}")
    return Shamir.combine(numbered[:needed], ssss=False)


def share_hash(share: bytes) -> bytes:
    return transcript("share", share)


def encrypt_share(share: bytes, key: bytes, bound_to: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, share, bound_to)


def decrypt_share(encrypted: bytes, key: bytes, bound_to: bytes) -> bytes | None:
    """Return None if the share was altered, or is bound to something else."""
    try:
        return AESGCM(key).decrypt(encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], bound_to)
    except (InvalidTag, ValueError):
        return None
