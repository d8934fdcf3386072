"""Have the sites score the global model against their given labels."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedltf_core.metrics import CONFIDENCE_BINS, ClassCounts
from fedltf_core.wire.protocol import (
    AgreementOptions,
    AloneOptions,
    HoldoutOptions,
    Shapes,
    Statistics,
)
from fedltf_core.wire.weights import pack
from server_app.evaluation.evaluator import Evaluator
from server_app.records.recorder import RunRecorder
from server_app.records.run_folder import Diagnostics
from server_app.records.summary import SpotCheckSummary
from server_app.transport.exchange import FrozenInputs
from server_app.transport.queries import Queries
from server_app.transport.query import Query
from server_app.transport.site_registry import Participant

_TRAINING_SAMPLE = 1000  # Images, over all sites.


@dataclass(frozen=True)
class SiteScores:
    """The global model's scores against the sites' given labels.

    Each method asks the sites about the network as it now is, and records their answers.
    """

    queries: Queries
    recorder: RunRecorder
    evaluator: Evaluator

    def holdout(self) -> ClassCounts | None:
        """Return the agreement with unseen labels, and make it the run's and each site's."""
        summary, federation = self.recorder.summary, self.queries.federation
        if not (sites := self.scoring_sites):
            return None
        by_cell, squares = summary.site_effect == "shortcut", (len(summary.target.choices) + 1,)
        counts = {
            **self._agreement_shape,
            "confidences": (2, CONFIDENCE_BINS),
            "before_reviews": (2,),
        }
        cells = {"cell_agreement": counts["agreement"], "cell_squares": squares} if by_cell else {}
        errors = {"errors": (2,)} if summary.predicts == "grade" else {}

        def is_possible(sites: Sequence[Participant], said: Statistics) -> bool:
            most = self.scorable(sites) * summary.target.questions
            return all(
                _are_counts(said[n].reshape(len(said[n]), -1), most) for n in counts
            ) and all(
                (
                    (x >= 0) & (x <= most * (len(summary.classes) ** 2 if name in errors else most))
                ).all()
                for name, x in said.items()
            )

        query = Query(
            "holdout",
            "scoring its held-out images",
            federation.settings.round_timeout,
            {**counts, "squares": squares, "before_withheld": (), **cells, **errors},
            by_site=["agreement"],
            options=lambda _: HoldoutOptions(by_cell=by_cell),
            is_possible=is_possible,
            **self.model_inputs(),
        )
        answers = self.queries.add_up(query, sites)
        for site in summary.sites:
            own = answers.by_site.get(site.name)
            site.holdout_agreement = ClassCounts(own["agreement"]).accuracy if own else None
        return self._record_holdout(answers.statistics) if answers.statistics else None

    def _record_holdout(self, said: Statistics) -> ClassCounts:
        summary, by_folds = self.recorder.summary, self.queries.federation.settings.scored_by_folds
        headline = total = ClassCounts(said["agreement"], said["squares"], said.get("errors"))
        if "cell_agreement" in said:  # A mean over the images would reward knowing the site.
            headline = ClassCounts(said["cell_agreement"], said["cell_squares"])
        summary.scored_by = "folds" if by_folds else "holdout"
        summary.holdout_agreement = headline.accuracy
        summary.balanced_holdout_agreement = headline.balanced_accuracy
        labelled, agreed = said["before_reviews"].tolist()
        # A site that changed too few labels counts them as they are now, which would flatter.
        if summary.reviewed and labelled and said["before_withheld"] < 0.5:
            summary.agreement_before_reviews = round(100 * agreed / labelled, 2)
        diagnostics = Diagnostics.of(self.recorder.folder)
        diagnostics.holdout = total.counts.tolist()
        if total.images and not self.evaluator.test_images:
            summary.describe_headline(headline, total)
            diagnostics.confidences = said["confidences"].tolist()
        diagnostics.write(self.recorder.folder.diagnostics)
        return total

    def spot_check(self) -> None:
        """Add up how the model and the labels fare against the sites' spot checks."""
        summary, federation = self.recorder.summary, self.queries.federation
        checked = {site.name: site.spot_checked or 0 for site in summary.sites}
        sites = [site for site in federation.sites if checked[site.name]]
        if not (sites or summary.spot_checked):
            return

        def is_possible(sites: Sequence[Participant], said: Statistics) -> bool:
            most = sum(checked[site.name] for site in sites) or summary.spot_checked or 0
            names = {site.name for site in sites}
            images = sum(site.images or 0 for site in summary.sites if site.name in names)
            return all(_is_stratum(sums, most, images) for sums in said.values())

        query = Query(
            "spot_check",
            "scoring its spot check",
            federation.settings.round_timeout,
            {"model": (4,), "labels": (4,)},
            by_site=["model"],
            is_possible=is_possible,
            **self.model_inputs(),
        )
        answers = self.queries.add_up(query, sites)
        silent = [name for name, each in answers.by_site.items() if not each["model"][0]]
        if counted := [name for name in answers.counted if name not in silent]:
            summary.spot_check = SpotCheckSummary.of(counted, **answers.statistics)

    def training_sample(self, *, out_of_fold: bool) -> ClassCounts | None:
        """Return the agreement with a sample of the training labels; None if any site fails."""
        sites = self.training_sites
        share = min(1, _TRAINING_SAMPLE / sum(site.labelled for site in sites))
        query = Query(
            "training_agreement",
            "scoring a sample of its images",
            self.queries.federation.settings.round_timeout,
            self._agreement_shape,
            options=lambda _: AgreementOptions(share=share, out_of_fold=out_of_fold),
            is_possible=lambda sites, said: _are_counts(
                said["agreement"], sum(site.labelled for site in sites)
            ),
            **self.model_inputs(),
        )
        answers = self.queries.add_up(query, sites)
        # Phases compare only on the same images.
        whole = answers.statistics and not answers.failures
        return ClassCounts(answers.statistics["agreement"]) if whole else None

    def fit_alone(self) -> None:
        """Have each of several sites fit a probe of its own, and score it on its own images.

        Those are its test images if it `is_tested`, and otherwise its unseen labels. With secure
        sums the score stays at the site, for its own report.
        """
        federation, summary = self.queries.federation, self.recorder.summary
        network, by_name = federation.network, {site.name: site for site in summary.sites}
        sites = [x for x in self.training_sites if self.is_tested(x) or self.scorable([x])]
        if len(federation.sites) < 2 or not sites:
            return
        tested = {site.name for site in sites if self.is_tested(site)}
        layer = {name: tuple(x.shape) for name, x in network.head.named_parameters() if tested}
        query = Query(
            "alone",
            "fitting a probe alone",
            federation.settings.round_timeout,
            {} if self.queries.sums else {"scored": (), "correct": (), "groups": (), **layer},
            options=lambda _: AloneOptions(send_layer=bool(tested)),
            is_possible=lambda sites, said: (
                not said
                or _are_counts(
                    np.stack([said["scored"], said["correct"]])[:, None], self.scorable(sites)
                )
            ),
            **self.model_inputs(),
        )
        reports, answers = self.queries.ask(query, sites)
        self.queries.require_quorum(answers)
        for name, report in reports.items():
            site, said = by_name[name], report.statistics
            if name in tested:
                head = copy.deepcopy(network.head)
                head.load_state_dict({key: torch.tensor(said[key]) for key in layer})
                counts = self.evaluator.site_counts(network, name, head)
                site.alone, site.compared_images = counts.accuracy, counts.images
                site.compared_groups = round(counts.groups, 1)
            elif (scored := float(said.get("scored", 0))) > 0:
                site.alone = round(100 * float(said["correct"]) / scored, 2)
                site.compared_images = int(scored)
                site.compared_groups = round(min(max(float(said["groups"]), 1), scored), 1)

    def note_federated(self) -> None:
        """Put the final model's score beside each site's `alone`, on the same images."""
        tested = {site.name for site in self.queries.federation.sites if self.is_tested(site)}
        for site in self.recorder.summary.sites:
            site.federated = site.test_accuracy if site.name in tested else site.holdout_agreement

    def model_inputs(self) -> dict[str, Any]:
        """Return a Query's fields that send the last layer, and the backbone as `encoder`."""
        network = self.queries.federation.network
        encoder = FrozenInputs({"encoder": pack(network.backbone)})
        return {"models": {"head": pack(network.head)}, "frozen": encoder}

    def scorable(self, sites: Sequence[Participant]) -> int:
        """Return how many images these sites can score at most."""
        names, by_folds = {s.name for s in sites}, self.queries.federation.settings.scored_by_folds
        own = [site for site in self.recorder.summary.sites if site.name in names]
        return sum((site.held_out or 0) + by_folds * site.labelled for site in own)

    def is_tested(self, site: Participant) -> bool:
        """Say whether the site's own fit meets test images of its own.

        A deployed site never sends its fit, nor does any site in a run with secure sums.
        """
        deployed = self.queries.federation.settings.runtime == "deploy"
        return site.name in self.evaluator.test_sites and not (deployed or self.queries.sums)

    @property
    def scoring_sites(self) -> list[Participant]:
        return [site for site in self.queries.federation.sites if self.scorable([site])]

    @property
    def training_sites(self) -> list[Participant]:
        return [
            site for site in self.queries.federation.sites if site.can_train(labelled_only=True)
        ]

    @property
    def _agreement_shape(self) -> Shapes:
        return {"agreement": (3, len(self.recorder.summary.target.choices))}


def _are_counts(rows: NDArray[np.float64], most: int) -> bool:
    """Check rows that each count the same `most` images or fewer, and a last of those right."""
    if not ((rows >= 0) & (rows <= most) & (rows == rows.round())).all():
        return False
    totals = rows[:-1].sum(axis=1)
    return bool((rows[-1] <= rows).all() and (totals == totals[0]).all() and totals[0] <= most)


def _is_stratum(sums: NDArray[np.float64], answers: int, images: int) -> bool:
    """Check sums of `stratum`, allowing for the rounding of a secure sum."""
    sampled, size, hits, squares = sums
    ordered = np.array([[0, sampled, answers], [sampled, size, images], [0, hits, size]])
    return bool((np.diff(ordered) > -0.01).all() and squares > size - 0.01)
