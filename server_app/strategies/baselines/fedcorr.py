"""FedCorr (Xu et al., 2022): find the noisy sites, train on the others, relabel, train on all.

Its phases share `state`. By site, "dimensions" lists what each turn measured, and "estimates"
holds the share of wrong labels at those that the last pass took for noisy.
"""

from statistics import fmean
from typing import Any

from pydantic import JsonValue

from fedltf_core.label_noise.mixtures import upper_group
from fedltf_core.seeds import derive_seed, numpy_generator
from fedltf_core.settings.phases import FedCorrFinetuneSettings, FedCorrPreprocessSettings
from fedltf_core.wire.protocol import Statistics
from server_app.rounds.round import INFERENCE_COST, Round
from server_app.strategies.base import PhaseStrategy
from server_app.strategies.supervised import SupervisedStrategy
from server_app.transport.quorum import quorum
from server_app.transport.site_registry import Site


class FedCorrPreprocessStrategy(PhaseStrategy):
    """In each pass every site has a round to itself, and then the noisy ones relabel."""

    settings: FedCorrPreprocessSettings
    state: dict[str, Any]

    def plan_rounds(self) -> list[Round]:
        network, sites, steps = {"network": self.federation.network}, self._sites, list[Round]()
        work = (self.settings.local_epochs + INFERENCE_COST) / sites
        for number in range(1, self.settings.rounds + 1):
            measured = dict.fromkeys(("loss", "dimension"), ())
            steps += [
                Round(n, self.settings.type, network, measured, work, place_in_schedule=number)
                for n in range(len(steps) + 1, len(steps) + 1 + sites)
            ]
            steps.append(_query(len(steps) + 1, "relabel_worst", self, {"noise_estimate": ()}))
        return steps

    def begin(self) -> None:
        self.state = {"dimensions": {}, "estimates": {}, "missed": 0}

    def choose_sites(self, step: Round) -> list[Site]:
        sites, (finished, turn) = self.eligible_sites(), self._place(step)
        if step.query:
            noisy = self._noisy(step)
            return [site for site in sites if noisy.get(site.name)]
        draws = numpy_generator(self.federation.settings.seed, "turns", self.name, finished)
        return [sites[draws.permutation(len(sites))[turn]]]

    def sites_needed(self, step: Round) -> int:
        """The quorum is that of the whole pass, so a turn may be missed while it can be met."""
        if step.query:
            return max(0, len(self.asked) - _spare_sites(self))
        return int(self.state["missed"] >= _spare_sites(self))

    def options(self, step: Round, site: Site) -> dict[str, JsonValue]:
        return {"noise_estimate": self.state["estimates"].get(site.name, 0.0)}

    def review(self, step: Round, statistics: Statistics) -> list[str]:
        replies = self.outcome.by_site
        if step.query:
            self.outcome.judged_noisy = self._noisy(step)
            estimates = {  # A noisy site that gave no estimate must not pass for a clean one.
                site.name: float(replies.get(site.name, {}).get("noise_estimate", 1))
                for site in self.asked
            }
            clipped = {name: min(max(value, 0.0), 1.0) for name, value in estimates.items()}
            self.state |= {"estimates": clipped, "missed": 0}
            return []
        self.state["missed"] += len(self.outcome.left_out)
        for name, reply in replies.items():
            if (dimension := float(reply["dimension"])) >= 0:
                self.state["dimensions"].setdefault(name, []).append(dimension)
        return []

    def title(self, step: Round) -> str:
        finished, turn = self._place(step)
        doing = "relabelling" if step.query else f"turn {turn + 1}/{self._sites}"
        return f"{self.name} pass {finished + 1}/{self.settings.rounds}, {doing}"

    @property
    def _sites(self) -> int:
        return len(self.eligible_sites())

    def _place(self, step: Round) -> tuple[int, int]:
        return divmod(step.number - 1, self._sites + 1)

    def _noisy(self, step: Round) -> dict[str, bool]:
        # The mean, where the paper has the sum, so that a missed turn does not look clean.
        means = {name: fmean(each) for name, each in sorted(self.state["dimensions"].items())}
        seed = derive_seed(self.federation.settings.seed, "mixture", self.name, step.number)
        return dict(zip(means, upper_group(list(means.values()), seed).tolist(), strict=True))


class FedCorrTrainStrategy(SupervisedStrategy):
    continues = True

    def metrics(self) -> tuple[str, ...]:
        return "loss", "relabelled"


class FedCorrFinetuneStrategy(FedCorrTrainStrategy):
    """The clean sites train, and then the others relabel by that model."""

    settings: FedCorrFinetuneSettings
    state: dict[str, Any]

    def plan_rounds(self) -> list[Round]:
        training = super().plan_rounds()
        return training and [*training, _query(len(training) + 1, "relabel_all", self, {})]

    def eligible_sites(self) -> list[Site]:
        sites = super().eligible_sites()
        clean = [site for site in sites if self._estimate(site) <= self.settings.clean_up_to]
        return clean or [min(sites, key=self._estimate)]

    def choose_sites(self, step: Round) -> list[Site]:
        if not step.query:
            return super().choose_sites(step)
        limit = self.settings.clean_up_to
        return [site for site in super().eligible_sites() if self._estimate(site) > limit]

    def sites_needed(self, step: Round) -> int:
        return max(int(step.trains), len(self.asked) - _spare_sites(self))

    def _estimate(self, site: Site) -> float:
        measured = self.state["dimensions"]
        unheard = bool(measured) and site.name not in measured  # It must not pass for clean.
        return float(self.state["estimates"].get(site.name, unheard))


def _spare_sites(strategy: PhaseStrategy) -> int:
    """How many of all the sites may fail, though a round asks only some."""
    sites = len(PhaseStrategy.eligible_sites(strategy))
    return sites - quorum(strategy.federation.settings, sites)


def _query(
    number: int, task: str, strategy: PhaseStrategy, statistics: dict[str, tuple[int, ...]]
) -> Round:
    network = {"network": strategy.federation.network}
    return Round(
        number,
        task,
        network,
        statistics,
        INFERENCE_COST / 2,
        False,
        query=True,
        changes_state=True,
    )
