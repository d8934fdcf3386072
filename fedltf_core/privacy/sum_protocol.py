"""One attempt at a secure sum (Bonawitz et al., CCS 2017): its messages, a site, and the server.

A lost site is awaited, so a pair's mask is never reconstructed: only the seeds of the sites'
own masks are shared. Until a majority reveal those, not even the sum can be read.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import Field

from fedltf_core.names import format_names
from fedltf_core.privacy.masks import (
    SEED_BYTES,
    Words,
    apply_mask,
    decrypt_share,
    derive_key,
    encrypt_share,
    majority,
    own_mask_key,
    recover_seed,
    share_hash,
    split_seed,
)
from fedltf_core.privacy.peers import SecureSumError
from fedltf_core.privacy.secret_files import BinaryModel, read_secret, remove_secret, write_secret
from fedltf_core.privacy.signing import Key, SigningKey, is_signed, transcript


class SignedKey(BinaryModel):
    """A site's public X25519 key for one attempt at one sum."""

    key: Key
    signature: bytes

    @staticmethod
    def statement(run_id: str, site: str, key: bytes) -> bytes:
        return transcript("key", run_id, site, key)


class EncryptedShare(BinaryModel):
    """One share of a site's seed, on its way to its holder.

    Attributes:
        hash: Of the share itself, by which the server checks what the holder later reveals.
        contributes: False if the sender had nothing to add, and masked zeros.
        signature: The sender's, over those two, the attempt and the holder.
    """

    encrypted: bytes
    hash: bytes
    contributes: bool
    signature: bytes

    @staticmethod
    def statement(bound_to: bytes, share_hash: bytes, *, contributes: bool) -> bytes:
        return transcript("share hash", bound_to, share_hash, bytes([contributes]))


def require_signed_keys(
    keys: Mapping[str, SignedKey], run_id: str, sites: Mapping[str, bytes]
) -> None:
    """Raise SecureSumError, naming the site, unless each key is signed by its site in the set."""
    for site, signed in keys.items():
        statement = SignedKey.statement(run_id, site, signed.key)
        if not is_signed(statement, signed.signature, sites[site]):
            raise SecureSumError(
                f"the key of {site} for this sum does not have that site's signature, so it was "
                "altered, or the site's signing key has changed"
            )


class UsedKeyError(Exception):
    """The site no longer has the secrets of this attempt, so the server must start another."""


class _UnusedKey(BinaryModel):
    private_key: Key


class _Upload(BinaryModel):
    """What the latest upload leaves for its unmasking. It holds no key of a mask.

    Attributes:
        key: The site's public key in that attempt.
        share_keys: By sender, for its share. They go once the shares are revealed.
        revealed: The answer to the unmasking, in case it is asked for again.
    """

    key: Key
    attempt: bytes
    share_keys: dict[str, Key] = Field(default_factory=dict)
    revealed: dict[str, bytes] = Field(default_factory=dict)


@dataclass(frozen=True)
class SumSite:
    """One site in one run. All its memory is on disk.

    Attributes:
        records: The folder with its signing key.
        secrets: The folder for what lasts one attempt. If that is lost, so is only the attempt.
    """

    name: str
    run_id: str
    records: Path
    secrets: Path

    @cached_property
    def signing_key(self) -> SigningKey:
        return SigningKey(self.records)

    def new_key(self) -> SignedKey:
        """Make the key for the next attempt. Any earlier one is void from now on."""
        for file in self.secrets.glob("key-*.json"):
            remove_secret(file)
        private = os.urandom(32)
        public = X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()
        write_secret(self._key_file(public), _UnusedKey(private_key=private))
        statement = SignedKey.statement(self.run_id, self.name, public)
        return SignedKey(key=public, signature=self.signing_key.sign(statement))

    def check_keys(self, sites: Mapping[str, bytes], keys: Mapping[str, SignedKey]) -> None:
        """Refuse an attempt's keys before any work is done for it."""
        if odd := sorted(sites.keys() ^ keys.keys()):
            raise SecureSumError(f"the sum's keys and the run's set differ in {format_names(odd)}")
        require_signed_keys(keys, self.run_id, sites)
        if not self._key_file(keys[self.name].key).exists():
            raise UsedKeyError

    def mask(
        self,
        words: Words,
        sites: Mapping[str, bytes],
        keys: Mapping[str, SignedKey],
        *,
        subject: bytes,
        contributes: bool,
    ) -> dict[str, EncryptedShare]:
        """Mask the words in place, and return the shares of the site's seed, by holder.

        Args:
            sites: The run's set.
            keys: Those of this attempt, which `check_keys` has passed.
            subject: A hash of what was asked. Sites that were asked different things cannot unmask.
        """
        own, names = keys[self.name].key, sorted(sites)
        private = self._take_key(own)
        parts = (part for name in names for part in (name, sites[name], keys[name].key))
        attempt, seed = transcript("attempt", self.run_id, subject, *parts), os.urandom(SEED_BYTES)
        apply_mask(words, own_mask_key(seed))
        shares, share_keys = {}, {}
        for peer, share in split_seed(seed, names).items():
            secret = _agree(private, keys[peer].key, peer)
            if peer != self.name:
                pair = derive_key(secret, "pair mask", attempt, *sorted([self.name, peer]))
                apply_mask(words, pair, subtract=peer < self.name)
            # Its own share takes the same way, under a key that it agrees with itself.
            share_keys[peer] = derive_key(secret, "share key", attempt, peer, self.name)
            key = derive_key(secret, "share key", attempt, self.name, peer)
            bound_to, hashed = _route(attempt, self.name, peer), share_hash(share)
            statement = EncryptedShare.statement(bound_to, hashed, contributes=contributes)
            shares[peer] = EncryptedShare(
                encrypted=encrypt_share(share, key, bound_to),
                hash=hashed,
                contributes=contributes,
                signature=self.signing_key.sign(statement),
            )
        write_secret(self._upload_file, _Upload(key=own, attempt=attempt, share_keys=share_keys))
        return shares

    def reveal(
        self,
        sites: Mapping[str, bytes],
        key: bytes,
        shares: Mapping[str, EncryptedShare],
        *,
        min_contributors: int,
    ) -> dict[str, bytes]:
        """Decrypt the site's share of each seed, if every site of the set has uploaded.

        Args:
            key: The site's public key in the attempt that is meant.
            shares: By sender.
        """
        upload = read_secret(self._upload_file, _Upload)
        if upload is None or upload.key != key:
            raise UsedKeyError
        if upload.revealed:
            return upload.revealed
        if odd := sorted(sites.keys() ^ shares.keys()):
            raise SecureSumError(f"the uploads and the run's set differ in {format_names(odd)}")
        revealed = {name: self._open(upload, name, sites[name], shares[name]) for name in sites}
        if (count := sum(share.contributes for share in shares.values())) < min_contributors:
            raise SecureSumError(
                f"it unmasks only sums to which {min_contributors} sites contribute, not {count}"
            )
        write_secret(self._upload_file, _Upload(key=key, attempt=upload.attempt, revealed=revealed))
        return revealed

    def _open(self, upload: _Upload, sender: str, signer: bytes, share: EncryptedShare) -> bytes:
        bound_to = _route(upload.attempt, sender, self.name)
        statement = EncryptedShare.statement(bound_to, share.hash, contributes=share.contributes)
        if not is_signed(statement, share.signature, signer):
            raise SecureSumError(
                f"the share from {sender} is not signed for this sum, so it was altered, or that "
                "site was given another order"
            )
        opened = decrypt_share(share.encrypted, upload.share_keys[sender], bound_to)
        if opened is None or share_hash(opened) != share.hash:
            raise SecureSumError(f"the share from {sender} was altered")
        return opened

    def _take_key(self, public: bytes) -> X25519PrivateKey:
        """The key is deleted before it is used, so no crash or repeated order uses it twice."""
        stored = read_secret(file := self._key_file(public), _UnusedKey)
        if stored is None or not remove_secret(file):
            raise UsedKeyError
        return X25519PrivateKey.from_private_bytes(stored.private_key)

    def _key_file(self, public: bytes) -> Path:
        return self.secrets / f"key-{public.hex()}.json"

    @property
    def _upload_file(self) -> Path:
        return self.secrets / "upload.json"


def _agree(private: X25519PrivateKey, public: bytes, peer: str) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise SecureSumError(f"the key of {peer} for this sum gives no secret") from None


def _route(attempt: bytes, sender: str, holder: str) -> bytes:
    return transcript("route", attempt, sender, holder)


class MaskedSum:
    """The server's side of one attempt at a secure sum. It holds one vector, however many upload.

    It takes every site's upload, and then the shares that a majority reveal.
    """

    def __init__(self, sites: Sequence[str], zeros: Words) -> None:
        self._sites, self._total = sites, zeros
        self._shares: dict[str, Mapping[str, EncryptedShare]] = {}  # By sender, and then holder.
        self._revealed: dict[str, Mapping[str, bytes]] = {}  # By holder, and then sender.

    def add(self, site: str, words: Words, shares: Mapping[str, EncryptedShare]) -> None:
        if [(x.shape, x.dtype) for x in words] != [(x.shape, x.dtype) for x in self._total]:
            raise SecureSumError("its upload has the wrong length or type; check its installation")
        if shares.keys() != set(self._sites):
            raise SecureSumError("its upload lacks a share for some site; check its installation")
        self._total.narrow[:] += words.narrow
        self._total.wide[:] += words.wide
        self._shares[site] = shares

    @property
    def contributors(self) -> list[str]:
        """The sites that have uploaded more than zeros."""
        return [
            site
            for site, shares in self._shares.items()
            if all(share.contributes for share in shares.values())
        ]

    def shares_for(self, holder: str) -> dict[str, EncryptedShare]:
        return {sender: self._shares[sender][holder] for sender in self._sites}

    def add_revealed(self, holder: str, revealed: Mapping[str, bytes]) -> None:
        for sender, sent in self.shares_for(holder).items():
            share = revealed.get(sender, b"")
            if len(share) != SEED_BYTES or share_hash(share) != sent.hash:
                raise SecureSumError(
                    f"the share that it revealed is not the one that {sender} signed"
                )
        self._revealed[holder] = revealed

    @property
    def can_unmask(self) -> bool:
        return len(self._revealed) >= majority(len(self._sites))

    def unmask(self) -> Words:
        """Take off each site's own mask. Those of the pairs have cancelled. Call it once."""
        for sender in self._sites:
            shares = {holder: revealed[sender] for holder, revealed in self._revealed.items()}
            apply_mask(self._total, own_mask_key(recover_seed(shares, self._sites)), subtract=True)
        return self._total
