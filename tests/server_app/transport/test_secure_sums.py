"""Runs with secure sums whose sites are lost, late, or tampered with."""

import shutil
import sys

import numpy as np
import pytest

import fedltf
from client_app.tasks import TASKS
from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.errors import DivergedError, RunError
from fedltf_core.privacy import sum_protocol
from fedltf_core.privacy.masks import Words
from fedltf_core.wire import secure_parts as wire
from tests.support.runs import TINY, metrics_of, same_weights, stopped, weights_of
from tests.support.secure_sums import FEDAVG, SECURE, Tap

pytestmark = pytest.mark.slow

RUN = (*FEDAVG, "model=lenet5", SECURE)
TRAIN, UNMASK, KEYS = "supervised", wire.UNMASK_TASK, wire.KEYS_TASK
DIED, NO_REPLY = 8, 100  # The codes of the errors that the server then gets.


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return fedltf.run(*TINY, *RUN, f"output_dir={tmp_path_factory.mktemp('undisturbed')}").folder


@pytest.fixture
def tap(monkeypatch):
    return Tap(monkeypatch, InProcessGrid)


@pytest.fixture
def masks(monkeypatch):
    """Each mask that a site applies, as its key and its sign."""
    honest, used = sum_protocol.apply_mask, []

    def noting(words, key, *, subtract=False):
        if isinstance(sys._getframe(1).f_locals["self"], sum_protocol.SumSite):
            used.append((key, subtract))
        honest(words, key, subtract=subtract)

    monkeypatch.setattr(sum_protocol, "apply_mask", noting)
    return used


def in_training(tap, site, act):
    """Pass over the unmasking of the label counts."""
    tap.once(site, UNMASK, lambda call: call.deliver())
    tap.once(site, UNMASK, act)


def killed_before_its_upload(tap):
    tap.once("site-01", TRAIN, lambda call: call.error(DIED))


def killed_with_its_upload_made(tap):
    tap.once("site-01", TRAIN, lambda call: call.deliver() and call.error(DIED))


def killed_before_unmasking(tap):
    in_training(tap, "site-01", lambda call: call.error(DIED))


def a_majority_killed_before_unmasking(tap):
    for site in ("site-00", "site-02"):
        in_training(tap, site, lambda call: call.error(DIED))


def back_with_an_empty_work_folder(tap):
    def emptied(call):
        shutil.rmtree(call.order.settings.output_dir / "sites" / "site-01" / "state")
        return call.deliver()

    in_training(tap, "site-01", emptied)


def late(before):
    """The order is carried out only when the next attempt has got as far as `before`."""

    def fault(tap):
        def hold(held):
            tap.once("site-01", before, lambda call: held.deliver() and call.deliver())
            return held.error(NO_REPLY, "no reply within 1 s")

        tap.once("site-01", TRAIN, hold)

    return fault


def every_order_repeated(tap):
    for task in (KEYS, UNMASK, TRAIN):
        tap.once("site-01", task, lambda call: call.deliver() and call.deliver())


@pytest.mark.parametrize(
    ("fault", "attempts"),
    [
        (killed_before_its_upload, 3),
        (killed_with_its_upload_made, 3),
        (killed_before_unmasking, 2),
        (a_majority_killed_before_unmasking, 3),
        (back_with_an_empty_work_folder, 3),
        pytest.param(late(KEYS), 3, id="late_before_new_keys"),
        pytest.param(late(TRAIN), 3, id="late_after_new_keys"),
        (every_order_repeated, 3),
    ],
)
def test_the_run_ends_right_and_no_mask_is_used_twice(
    train, undisturbed, tap, masks, fault, attempts
):
    fault(tap)

    result = train(*RUN)

    assert tap.all_faults_happened
    assert same_weights(weights_of(result.folder), weights_of(undisturbed))
    assert [len(line["sites"]) for line in metrics_of(result.folder)] == [3, 3]
    uploads = [call for call, _, _ in tap.answers(wire.Upload)]
    assert sum((c.order.site, c.order.task) == ("site-00", TRAIN) for c in uploads) == attempts
    assert len(set(masks)) == len(masks) == 3 * len(uploads)
    # Whatever was unmasked had an upload from each site of the one set.
    attempts_of = [{x.key for x in call.part(wire.UploadRequest).keys.values()} for call in uploads]
    for call, _, _ in tap.answers(wire.Revealed):
        assert sum(call.part(wire.UnmaskRequest).key in keys for keys in attempts_of) == 3
        assert call.part(wire.SiteSet) == uploads[0].part(wire.SiteSet)


def test_a_site_that_stays_away_stops_the_run_with_nothing_unmasked(tmp_path, tap, undisturbed):
    for _ in range(5):
        tap.once("site-01", TRAIN, lambda call: call.error(5))

    with pytest.raises(RunError, match=r"needs every site.* site-01: its node went offline"):
        fedltf.run(*TINY, *RUN, f"output_dir={tmp_path}")

    assert len(tap.answers(wire.Revealed)) == 3  # Those of the label counts.
    with pytest.raises(
        fedltf.SettingsError, match=r"min_sites=2 lets a round go on without a site"
    ):
        fedltf.resume(tmp_path, "federation.min_sites=2")
    assert same_weights(weights_of(fedltf.resume(tmp_path).folder), weights_of(undisturbed))


def test_a_resume_is_exact_with_new_masks(train, tmp_path, monkeypatch, masks):
    run = (*RUN, "aggregator=adam")
    folder = stopped(tmp_path / "stopped", monkeypatch, *TINY, *run, before=2)

    fedltf.resume(folder)

    assert len(set(masks)) == len(masks) == 4 * 3 * 3  # The counts, and round 2 twice.
    assert same_weights(weights_of(folder), weights_of(train(*run).folder))


def test_a_site_with_a_new_signing_key_is_named_at_a_resume(tmp_path, monkeypatch):
    folder = stopped(tmp_path / "stopped", monkeypatch, *TINY, *RUN, before=2)
    shutil.rmtree(folder / "sites" / "site-01" / "records")

    with pytest.raises(RunError, match="does not have the signing key of site-01"):
        fedltf.resume(folder)


def flipped(content):
    return bytes([content[0] ^ 1]) + content[1:]


def changed(model, **fields):
    return model.model_copy(update=fields)


def altered_key(call):
    request = call.part(wire.UploadRequest)
    key = changed(request.keys["site-02"], key=flipped(request.keys["site-02"].key))
    return call.alter(changed(request, keys=request.keys | {"site-02": key})).deliver()


def altered_share(call):
    request = call.part(wire.UnmaskRequest)
    share = changed(share := request.shares["site-02"], encrypted=flipped(share.encrypted))
    return call.alter(changed(request, shares=request.shares | {"site-02": share})).deliver()


def altered_reply(kind, change):
    def act(call):
        reply = call.deliver()
        reply.content = wire.with_parts(reply.content, change(wire.read_part(reply.content, kind)))
        return reply

    return act


def altered_words(change):
    def act(call):
        content = (reply := call.deliver()).content
        words = Words(*map(change, wire.read_words(content)))
        reply.content = wire.upload_content(wire.read_part(content, wire.Upload), words)
        return reply

    return act


def smaller_set(call):
    sites = {name: key for name, key in call.part(wire.SiteSet).sites.items() if name != "site-02"}
    request = call.part(wire.UploadRequest)
    keys = {name: request.keys[name] for name in sites}
    return call.alter(wire.SiteSet(sites=sites), changed(request, keys=keys)).deliver()


def other_weights(call):
    call.deliver()
    request = call.part(wire.UploadRequest)
    return call.alter(changed(request, layout=changed(request.layout, total_images=999))).deliver()


def forged_next_key(upload):
    return changed(upload, next_key=changed(upload.next_key, key=bytes(32)))


@pytest.mark.parametrize(
    ("task", "act", "cause"),
    [
        (TRAIN, altered_key, "site-01: .*the key of site-02"),
        (UNMASK, altered_share, "site-01: .*the share from site-02 was altered"),
        (TRAIN, smaller_set, "site-01: .*another set of sites, which differs in site-02"),
        (TRAIN, other_weights, "site-01: .*with other weights before"),
        (TRAIN, lambda call: call.alter(round=2).deliver(), "from site-01 .* another order"),
        (TRAIN, altered_reply(wire.Upload, forged_next_key), "site-01: the key of site-01"),
        (TRAIN, altered_reply(wire.Upload, lambda x: changed(x, images=1)), "site-01: .* 1 images"),
        (TRAIN, altered_reply(wire.Upload, lambda x: changed(x, shares={})), "site-01: .* lacks"),
        (TRAIN, altered_words(lambda part: part[1:]), "site-01: .* wrong length"),
        (TRAIN, altered_words(lambda part: part + 1), "masks did not cancel"),
        (
            UNMASK,
            altered_reply(
                wire.Revealed, lambda x: changed(x, shares=x.shares | {"site-02": bytes(16)})
            ),
            "site-01: the share that it revealed is not the one that site-02 signed",
        ),
    ],
)
def test_what_was_tampered_with_is_refused_by_name(train, tap, task, act, cause):
    tap.once("site-01", task, act)

    with pytest.raises(RunError, match=cause):
        train(*RUN)


def move_a_parameter(monkeypatch, by):
    honest = TASKS[TRAIN]

    def moved(job):
        report = honest(job)
        report.models["network"]["float32"][-1] += by if job.order.site == "site-01" else 0
        return report

    monkeypatch.setitem(TASKS, TRAIN, moved)


def test_a_change_beyond_narrow_words_is_added_in_wide_ones(train, tap, monkeypatch):
    move_a_parameter(monkeypatch, 300)

    secure, clear = (train(*FEDAVG, "train.rounds=1", *more).folder for more in ([SECURE], []))

    assert weights_of(secure)["head.bias"][-1] == pytest.approx(100, abs=1)
    for name, tensor in weights_of(clear).items():
        np.testing.assert_allclose(weights_of(secure)[name], tensor, rtol=2e-7, atol=1e-12)
    # The narrow attempt stayed masked, or it would have shown the sum without site-01.
    assert len(tap.answers(wire.Revealed)) == 2 * 3


@pytest.mark.parametrize(
    ("by", "cause"), [(np.nan, "non-finite values"), (1e30, "values too large")]
)
def test_divergence_is_told_as_it_is_in_the_clear(train, monkeypatch, by, cause):
    move_a_parameter(monkeypatch, by)

    with pytest.raises(
        DivergedError, match=f"site-01: network has {cause}.* lower this phase's lr"
    ):
        train(*RUN)
