"""Close a run at the sites: each takes the model, and lists its suspects."""

from fedltf_core.events import Event, emit
from fedltf_core.storage.model_file import Calibration
from fedltf_core.wire.options import CloseOptions, Comparison
from server_app.evaluation.site_scores import SiteScores
from server_app.transport.query import Answers, Query
from server_app.transport.site_registry import Participant


def close_sites(
    scores: SiteScores, calibration: Calibration, trained_on: int, *, asks_noise: bool
) -> Answers:
    """Ask every site that has not yet closed, and with `asks_noise` record its noise rate.

    `trained_on` is the number of labelled images at all the sites.
    """
    queries, federation = scores.queries, scores.queries.federation
    by_name = {site.name: site for site in scores.recorder.summary.sites}

    def options(site: Participant) -> CloseOptions:
        alone, federated = by_name[site.name].alone, by_name[site.name].federated
        if not scores.is_tested(site) or alone is None or federated is None:
            return CloseOptions(trained_on=trained_on)
        images = by_name[site.name].compared_images
        groups = by_name[site.name].compared_groups or images
        comparison = Comparison(images=images, groups=groups, alone=alone, federated=federated)
        return CloseOptions(trained_on=trained_on, comparison=comparison)

    emit(Event("tick", "Listing suspect labels", 1.0))
    inputs = scores.model_inputs()
    inputs["models"]["calibration"] = calibration.arrays()
    query = Query(
        "close",
        "taking the model and listing its suspects",
        federation.settings.federation.prepare_timeout,
        {"noise_rate": (), "noise_range": (2,)} if asks_noise else {},
        options=options,
        **inputs,
    )
    # This is a site's last chance of the model, so even one that is not needed is awaited.
    remaining = [site.name for site in federation.sites if site.name not in queries.closed]
    federation.registry.await_sites(remaining, len(remaining))
    reports, answers = queries.ask(query, federation.sites)
    for name, report in reports.items() if query.statistics else ():
        rate = float(report.statistics["noise_rate"])
        low, high = report.statistics["noise_range"].round(4).tolist()
        by_name[name].estimated_noise_rate = round(rate, 4) if 0 <= rate <= 1 else None
        by_name[name].estimated_noise_range = (low, high) if 0 <= low <= high <= 1 else None
    return answers
