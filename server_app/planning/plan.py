"""A run that is ready to start, and its plan as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedltf_core.data.dataset import Problem, Split
from fedltf_core.events import format_table
from fedltf_core.hardware import Hardware
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.privacy import PrivacyStatement
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.reviews import Review
from server_app.planning.reuse import ReusedStage1, Stage1Fingerprint
from server_app.records.narration import noise_text, told_text
from server_app.records.run_folder import Inventory
from server_app.records.sentences import privacy_line, privacy_text
from server_app.records.summary import SiteSummary

AS_GIVEN = "as given"  # The partition of images whose source names their sites.
_MOST_SITES_LISTED = 24
_PLURALS = {"class": "classes", "grade": "grades", "findings": "findings"}


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start. Only the scorer is given `test` and `loss_samples`.

    `settings` differ from those asked for where a default did not suit the data or the machine.

    Attributes:
        network: With the weights that the run starts or goes on from.
        inventory: Digests of the data, by which a resumed run sees that it is the same.
        partition: How the images came to their sites, in words.
        loss_samples: Samples of rightly and wrongly labelled training images, for the loss curves.
        fingerprint: All that stage 1's weights depend on, if the run has a stage 1.
        reused: Stage 1 of another run, if `pretrain.from` names one.
        reviews: Those of `data.reviews`, as they were when the plan was made. None on a resume.
    """

    settings: Settings
    hardware: Hardware
    model: ModelSpec
    network: Network
    sites: list[SiteSummary]
    test: Split
    inventory: Inventory
    partition: str
    loss_samples: dict[str, Split] = field(default_factory=dict)
    fingerprint: Stage1Fingerprint | None = None
    reused: ReusedStage1 | None = None
    reviews: list[Review] | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan_text(plan: Plan) -> str:
    """Describe the method, data, sites and phases, as a run prints them before it trains."""
    settings, model = plan.settings, plan.model
    images = sum(site.images or 0 for site in plan.sites)
    network = model.pretrained.name if model.pretrained else model.architecture
    held = sum(site.held_out or 0 for site in plan.sites)
    if len(plan.test):
        scored_on = f"and {len(plan.test):,} test images"
    else:
        scored_on = f"images, of which {held:,} are held out" if held else "images"
    known = all(site.images is not None for site in plan.sites)
    privacy = PrivacyStatement.of(settings)
    heading = (
        f"Method   {settings.method} on {network}, preset {settings.preset}, "
        f"seed {settings.seed}\n"
        f"Data     {settings.data.type}: {f'{images:,}' if known else 'uncounted'} training "
        f"{scored_on}, "
        f"{len(model.classes)} {_PLURALS[model.predicts]}, {model.image_size} px\n"
        f"Sites    {len(plan.sites)}, {plan.partition}; {noise_text(settings, plan.sites)}\n"
        f"Privacy  {privacy_line(privacy)}\n"
        f"Runs on  {plan.hardware} ({settings.runtime})\n"
        f"Folder   {settings.output_dir}"
    )
    protects = privacy_text(privacy, deployed=settings.runtime == "deploy")
    parts = [heading, protects, "\n".join(plan.notes), _sites_text(plan), phases_text(settings)]
    return "\n\n".join(filter(None, parts)) + "\n"


def proposal_text(settings: Settings, backbones: Sequence[str]) -> str:
    """Describe a deployed run whose sites have told nothing. Their sizes pick among `backbones`."""
    network = " or else ".join(backbones or [settings.model.name or settings.model.type])
    by_size = ", whichever is the first that the sites can afford" * (len(backbones) > 1)
    return (
        f"Method   {settings.method} on {network}{by_size}\n"
        f"Privacy  {privacy_line(PrivacyStatement.of(settings))}\n\n{phases_text(settings)}\n"
    )


def phases_text(settings: Settings) -> str:
    """Tabulate the phases. It needs no data, so a dry run can show it before any download."""
    phases = settings.phases
    rows = [[name, *phase.plan_cells()] for name, phase in phases.items() if phase.rounds]
    total = f"Total local epochs: {sum(phase.total_epochs for phase in phases.values())}"
    if head_only := sum(phase.total_epochs for phase in phases.values() if not phase.views):
        total += f", of which {head_only} train only the last layer"
    if settings.federation.fraction < 1:
        total += "; a site has fewer, since it is not in every round"
    if any(phase.is_cut_short for phase in phases.values()):
        total += "; max_batches cuts them short"
    header = ["Phase", "Rounds", "Local epochs", "In all", "Batch", "Optimiser"]
    return "\n".join([format_table(header, rows), f"{total}.", *told_text(settings)])


def _sites_text(plan: Plan) -> str:
    listed = plan.sites[:_MOST_SITES_LISTED]
    rows = [
        [
            site.name,
            "private" if site.images is None else f"{site.images:,}",
            "unknown" if site.noise_rate is None else f"{site.noise_rate:.1%}",
        ]
        for site in listed
    ]
    more = len(plan.sites) - len(listed)
    rest = f"\n... and {more} more, listed in summary.json" if more else ""
    return format_table(["Site", "Images", "Wrong labels"], rows) + rest
