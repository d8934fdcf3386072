"""FedCorr (Xu et al., 2022): find the noisy sites, train on the others, relabel, train on all.

Its phases share their state. By site, "dimensions" lists the local intrinsic dimension that each
turn measured, and "estimates" holds the share of wrong labels at those that the last pass took for
noisy. "missed" counts the turns that this pass has lost.
"""

from dataclasses import replace
from statistics import fmean

from fedltf_core.label_noise import gmm_upper_component
from fedltf_core.seeds import derive_seed, numpy_generator
from fedltf_core.settings.phases import FedCorrFinetuneSettings, FedCorrPreprocessSettings
from fedltf_core.wire.protocol import FedCorrOptions
from server_app.rounds import INFERENCE_COST, Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy, SupervisedStrategy
from server_app.transport.reply_checks import quorum
from server_app.transport.site_registry import Participant


class FedCorrPreprocessStrategy(PhaseStrategy):
    """FedCorr's stage 1.

    In each pass every site has a round to itself, and then the noisy ones relabel.

    The mixture needs every site, so each is in every pass, whatever `federation.fraction` is.
    """

    settings: FedCorrPreprocessSettings

    def plan_rounds(self) -> list[Round]:
        sites, steps = len(self.eligible_sites()), list[Round]()
        lid = {"dimension": ()}
        for number in range(1, self.settings.rounds + 1):
            title = f"{self.name} pass {number}/{self.settings.rounds}"
            steps += [
                Round(
                    number=len(steps) + turn,
                    task=self.settings.type,
                    title=f"{title}, turn {turn}/{sites}",
                    models={"network": self.federation.network},
                    options=self._options,
                    outputs=Outputs(summed={"loss": (), **lid}, per_site=lid, models="per_site"),
                    reducer=self.average,
                    conclude=self._note_turn,
                    work=(self.settings.local_epochs + INFERENCE_COST) / sites,
                    place_in_schedule=number,
                )
                for turn in range(1, sites + 1)
            ]
            steps.append(
                replace(
                    _relabelling(self, len(steps) + 1, "relabel_worst", f"{title}, relabelling"),
                    outputs=Outputs(per_site={"noise_estimate": ()}),
                    conclude=self._note_estimates,
                )
            )
        return steps

    def begin(self) -> None:
        self.state.values = {"dimensions": {}, "estimates": {}, "missed": 0}

    def choose_sites(self, step: Round) -> list[Participant]:
        sites = self.eligible_sites()
        if step.read_only:
            noisy = self._noisy(step)
            return [site for site in sites if noisy.get(site.name)]
        finished, turn = divmod(step.number - 1, len(sites) + 1)
        draws = numpy_generator(self.federation.settings.seed, "turns", self.name, finished)
        return [sites[draws.permutation(len(sites))[turn]]]

    def sites_needed(self, step: Round) -> int:
        """The quorum is that of the whole pass, so a turn may be missed while it can be met."""
        if step.read_only:
            return max(0, len(self.asked) - _spare_sites(self))
        return int(self.state.values["missed"] >= _spare_sites(self))

    def _options(self, site: Participant) -> FedCorrOptions:
        return FedCorrOptions(noise_estimate=self.state.values["estimates"].get(site.name, 0.0))

    def _note_turn(self, step: Round, outcome: Outcome) -> None:
        self.state.values["missed"] += len(outcome.left_out)
        for name, reply in outcome.by_site.items():
            if (dimension := float(reply["dimension"])) >= 0:
                self.state.values["dimensions"].setdefault(name, []).append(dimension)

    def _note_estimates(self, step: Round, outcome: Outcome) -> None:
        outcome.judged_noisy = self._noisy(step)
        estimates = {  # A noisy site that gave no estimate must not pass for a clean one.
            site.name: float(outcome.by_site.get(site.name, {}).get("noise_estimate", 1))
            for site in self.asked
        }
        clipped = {name: min(max(value, 0.0), 1.0) for name, value in estimates.items()}
        self.state.values |= {"estimates": clipped, "missed": 0}

    def _noisy(self, step: Round) -> dict[str, bool]:
        # The mean, where the paper has the sum, so that a missed turn does not look clean.
        means = {
            name: fmean(each) for name, each in sorted(self.state.values["dimensions"].items())
        }
        seed = derive_seed(self.federation.settings.seed, "mixture", self.name, step.number)
        noisy = gmm_upper_component(list(means.values()), seed).tolist()
        return dict(zip(means, noisy, strict=True))


class FedCorrTrainStrategy(SupervisedStrategy):
    """FedCorr's stage 3. All sites train on the labels that the earlier phases have corrected."""

    def metrics(self) -> tuple[str, ...]:
        return "loss", "relabelled"


class FedCorrFinetuneStrategy(FedCorrTrainStrategy):
    """The clean sites train, and then the others relabel by that model."""

    settings: FedCorrFinetuneSettings

    def plan_rounds(self) -> list[Round]:
        training, title = super().plan_rounds(), f"{self.name} (relabel_all)"
        return training and [*training, _relabelling(self, len(training) + 1, "relabel_all", title)]

    def eligible_sites(self) -> list[Participant]:
        sites = super().eligible_sites()
        clean = [site for site in sites if self._estimate(site) <= self.settings.clean_up_to]
        return clean or [min(sites, key=self._estimate)]

    def choose_sites(self, step: Round) -> list[Participant]:
        if not step.read_only:
            return super().choose_sites(step)
        limit = self.settings.clean_up_to
        return [site for site in super().eligible_sites() if self._estimate(site) > limit]

    def sites_needed(self, step: Round) -> int:
        return max(int(step.trains), len(self.asked) - _spare_sites(self))

    def _estimate(self, site: Participant) -> float:
        measured = self.state.values["dimensions"]
        unheard = bool(measured) and site.name not in measured  # It must not pass for clean.
        return float(self.state.values["estimates"].get(site.name, unheard))


def _spare_sites(strategy: PhaseStrategy) -> int:
    """How many of all the sites may fail, though a round asks only some."""
    sites = len(PhaseStrategy.eligible_sites(strategy))
    return sites - quorum(strategy.federation.settings, sites)


def _relabelling(strategy: PhaseStrategy, number: int, task: str, title: str) -> Round:
    return Round(
        number=number,
        task=task,
        title=title,
        models={"network": strategy.federation.network},
        outputs=Outputs(),
        reducer=strategy.average,
        work=INFERENCE_COST / 2,
        trains=False,
        changes_state=True,
    )
