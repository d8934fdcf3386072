"""Both sides of one secure sum, without Flower."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedltf_core.privacy.masks import Words, apply_mask, own_mask_key, recover_seed
from fedltf_core.privacy.peers import SecureSumError
from fedltf_core.privacy.sum_protocol import MaskedSum, SumSite, UsedKeyError


def words_of(values):
    return Words(np.array(values, np.uint64).astype(np.uint32), np.array(values, np.uint64))


class Attempt:
    def __init__(self, root, names="abc"):
        self.sites = {n: SumSite(n, "run", root / n / "records", root / n / "state") for n in names}
        self.set = {name: site.signing_key.public for name, site in self.sites.items()}
        self.keys = {name: site.new_key() for name, site in self.sites.items()}
        self.server, self.uploads = MaskedSum(list(names), words_of([0, 0])), {}

    def upload(self, name, values=(1, 2), *, subject=b"", contributes=True):
        site, words = self.sites[name], words_of(values)
        site.check_keys(self.set, self.keys)
        shares = site.mask(words, self.set, self.keys, subject=subject, contributes=contributes)
        self.server.add(name, words, shares)
        self.uploads[name] = words

    def upload_all(self):
        for name in self.sites:
            self.upload(name)
        return self

    def reveal(self, name, shares=None):
        shares = shares or self.server.shares_for(name)
        return self.sites[name].reveal(self.set, self.keys[name].key, shares, min_contributors=2)


def flipped(content):
    return bytes([content[0] ^ 1]) + content[1:]


@settings(max_examples=12)
@given(st.data(), st.integers(2, 6))
def test_any_majority_unmasks_exactly_the_sum(data, count):
    values, names = data.draw(arrays(np.uint64, (count, 2))), "abcdef"[:count]
    with tempfile.TemporaryDirectory() as root:
        attempt = Attempt(Path(root), names)
        for name, row in zip(names, values, strict=True):
            attempt.upload(name, row)
        for name in data.draw(st.permutations(names))[: count // 2 + 1]:
            assert not attempt.server.can_unmask
            attempt.server.add_revealed(name, attempt.reveal(name))

    assert attempt.server.can_unmask
    total, expected = attempt.server.unmask(), words_of(values.sum(axis=0))
    assert [part.tolist() for part in total] == [part.tolist() for part in expected]


def test_an_upload_stays_masked_when_all_shares_are_revealed(tmp_path):
    attempt = Attempt(tmp_path).upload_all()
    seed = recover_seed({name: attempt.reveal(name)["a"] for name in "abc"}, "abc")

    apply_mask(upload := attempt.uploads["a"], own_mask_key(seed), subtract=True)

    assert upload.wide.min() > 2**20


def test_all_uploads_together_stay_masked_until_shares_are_revealed(tmp_path):
    uploads = Attempt(tmp_path).upload_all().uploads.values()

    assert sum(each.wide for each in uploads).min() > 2**20


def test_a_key_masks_once_and_no_secret_outlives_the_unmasking(tmp_path):
    attempt = Attempt(tmp_path).upload_all()
    secrets, site = tmp_path / "a" / "state", attempt.sites["a"]
    assert [(x.name, x.stat().st_mode & 0o777) for x in secrets.iterdir()] == [
        ("upload.json", 0o600)
    ]

    with pytest.raises(UsedKeyError):  # As a second process would, which checked the keys in time.
        site.mask(words_of([3, 4]), attempt.set, attempt.keys, subject=b"", contributes=True)

    assert attempt.reveal("a") == attempt.reveal("a")
    assert '"share_keys": {}' in (secrets / "upload.json").read_text()


def test_a_new_attempt_voids_the_one_before(tmp_path):
    first = Attempt(tmp_path)
    first.upload("a")
    first.upload("b")

    second = Attempt(tmp_path).upload_all()

    with pytest.raises(UsedKeyError):
        first.upload("c")
    with pytest.raises(UsedKeyError):
        first.reveal("a", second.server.shares_for("a"))


def test_a_site_reveals_nothing_unless_every_site_has_uploaded_in_this_attempt(tmp_path):
    earlier = Attempt(tmp_path).upload_all().server.shares_for("a")
    attempt = Attempt(tmp_path).upload_all()
    shares = attempt.server.shares_for("a")

    with pytest.raises(SecureSumError, match="differ in c"):
        attempt.reveal("a", {name: shares[name] for name in "ab"})
    with pytest.raises(SecureSumError, match="share from c is not signed for this sum"):
        attempt.reveal("a", shares | {"c": earlier["c"]})


def test_a_site_that_was_asked_something_else_is_not_unmasked(tmp_path):
    attempt = Attempt(tmp_path)
    for name in "abc":
        attempt.upload(name, subject=b"another model" * (name == "c"))

    with pytest.raises(SecureSumError, match=r"share from c .* another order"):
        attempt.reveal("a")


def test_a_site_does_not_unmask_a_sum_that_only_one_site_adds_to(tmp_path):
    attempt = Attempt(tmp_path)
    for name in "abc":
        attempt.upload(name, contributes=name == "a")

    assert attempt.server.contributors == ["a"]
    with pytest.raises(SecureSumError, match="2 sites contribute, not 1"):
        attempt.reveal("b")


@pytest.mark.parametrize("field", ["key", "signature"])
def test_an_altered_key_is_refused_by_name(tmp_path, field):
    attempt = Attempt(tmp_path)
    key = attempt.keys["b"]
    attempt.keys["b"] = key.model_copy(update={field: flipped(getattr(key, field))})

    with pytest.raises(SecureSumError, match="key of b"):
        attempt.upload("a")


@pytest.mark.parametrize("field", ["encrypted", "hash", "signature", "contributes", "holder"])
def test_an_altered_share_is_refused_by_name(tmp_path, field):
    attempt = Attempt(tmp_path).upload_all()
    shares = attempt.server.shares_for("a")
    if field == "holder":
        shares["b"] = attempt.server.shares_for("c")["b"]
    else:
        value = False if field == "contributes" else flipped(getattr(shares["b"], field))
        shares["b"] = shares["b"].model_copy(update={field: value})

    with pytest.raises(SecureSumError, match="share from b"):
        attempt.reveal("a", shares)


def test_the_server_refuses_a_revealed_share_that_is_not_the_signed_one(tmp_path):
    attempt = Attempt(tmp_path).upload_all()
    revealed = attempt.reveal("a")

    with pytest.raises(SecureSumError, match="not the one that b signed"):
        attempt.server.add_revealed("a", revealed | {"b": flipped(revealed["b"])})
