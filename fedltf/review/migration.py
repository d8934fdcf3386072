"""Work out the predictions of a run from a release that kept only its suspects and its model."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from client_app.site.folder import folder_name
from fedltf_core.data.shares import split_among_sites
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError
from fedltf_core.events import Event, emit
from fedltf_core.hardware import choose_hardware
from fedltf_core.storage.model_file import read_model
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.suspects import SUSPECTS_FILE, read_suspects
from server_app.records.run_folder import RunFolder


def rebuild_predictions(run: RunFolder, sites: Collection[Path]) -> None:
    """Write them into those sites' folders. The scores stay those of the run."""
    emit(Event("note", "This run is from an earlier FedLTF, so its model reads the images once."))
    settings, (network, spec) = run.read_settings(), read_model(run.path)
    changed = DataError(
        f"The data or a {SUSPECTS_FILE} has changed since {run.path} was trained, and that release "
        "kept too little to follow it. Train again on the data as it is now, and review that run."
    )
    dataset, hardware = load_dataset(settings.data), choose_hardware("auto", "fp32")
    shares = split_among_sites(dataset, settings)
    # Other images would give another holdout, and a spot check would then draw trained ones.
    sizes = {site.name: (site.images, site.held_out) for site in run.summary().sites}
    now = {name: (len(share.rows), share.held_out.sum()) for name, share in shares.items()}
    if dataset.classes != spec.classes or sizes != now:
        raise changed
    network = hardware.place(network)
    numbers = {name: number for number, name in enumerate(spec.classes)} | {"": -1}
    for position, (name, share) in enumerate(shares.items()):
        if (site := run.path / "sites" / folder_name(name)) not in sites:
            continue
        emit(Event("tick", "Predicting", position / len(shares)))
        images = dataset.train.take(share.rows)
        paths, files, digests = (
            [""] * len(images) if column is None else list(column)
            for column in (images.paths, images.files, images.digests)
        )
        listed = read_suspects(site, paths)
        try:
            given = [numbers[cells["given_label"]] for cells in listed]
            suggested = [numbers[cells["suggested_label"]] for cells in listed]
            scores = [float(cells["score"]) for cells in listed]
        except (KeyError, ValueError):
            raise changed from None
        if given != share.given_labels.tolist():
            raise changed
        top = hardware.outputs(network, images.images).nan_to_num().topk(2, dim=1)
        Predictions(
            classes=list(spec.classes),
            source=settings.data.model_dump(mode="json"),
            preprocessing=spec.preprocessing,
            sites=[name] * len(images),
            paths=paths,
            files=files,
            digests=digests,
            given=share.given_labels,
            suggested=np.array(suggested),
            predicted=top.indices[:, 0].numpy(),
            runner_up=top.indices[:, 1].numpy(),
            scores=np.array(scores, np.float32),
            gaps=(top.values[:, 0] - top.values[:, 1]).numpy(),
            held_out=share.held_out,
            unseen=share.held_out,
            groups=np.unique(share.units, return_inverse=True)[1],
        ).save(site)
