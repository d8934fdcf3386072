"""The overrides of `fedltf run` that suit a user's own images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedltf.autoconfig.layout import data_overrides, layout_text
from fedltf.autoconfig.private_run import require_named, require_the_same_reading, without_epsilon
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.data.user_data.preprocessing import choose_preprocessing
from fedltf_core.data.user_data.survey import Survey, survey_data
from fedltf_core.errors import SettingsError
from fedltf_core.events import Event, emit
from fedltf_core.hardware import choose_hardware
from fedltf_core.settings.choices import FIRST_CHOICES, METHOD, Given, names
from fedltf_core.settings.defaults import unused_run_folder
from fedltf_core.settings.relevance import refuse_what_findings_lack
from fedltf_core.settings.resolve import NO_RUN_FOLDER, split_overrides
from fedltf_core.settings.schema import Settings
from server_app.planning.backbone import Backbone, Sizes, with_model

# Keys and blocks that have a use only among several sites.
_FOR_SEVERAL_SITES = ("partition", "aggregator", "federation.fraction", "federation.min_sites")


def train_overrides(path: Path, overrides: Sequence[str]) -> list[str]:
    """Return ours and then the user's, which win. What was found and chosen is told in events."""
    typed = split_overrides(overrides)
    given = Given(typed, Path.cwd())
    # A private run names what the images suggest, so they are first read as for any other.
    public = replace(given, overrides=without_epsilon(typed)) if given.is_private else given
    chosen = {"method": METHOD, **data_overrides(path, public.overrides), **FIRST_CHOICES}
    chosen |= output_dir_override(path, typed, typed.get("method", METHOD))
    settings = public.resolved(public.with_any_backbone(chosen))
    survey = surveyed(settings)

    chosen |= _one_site(survey, typed) | ({"data.findings": "true"} if survey.findings else {})
    if survey.findings:  # What cannot learn them is refused before any backbone is looked for.
        asked = public.resolved(public.with_any_backbone(chosen))
        refuse_what_findings_lack(asked, is_private=given.is_private)
    frozen = replace(public, overrides=given.without_gradient_steps({}) | dict(public.overrides))
    chosen = given.without_gradient_steps(with_model(chosen, frozen, _sizes(settings, survey)))
    if given.is_private:
        require_named(chosen, typed, public.resolved(chosen), survey)
        if chosen["data"] == "folder" and len(survey.tables) == 1:  # A private run looks for none.
            chosen |= {"data": "table", "data.labels": str(path / survey.tables[0])}
        require_the_same_reading(given.resolved(chosen), survey)
    return given.joined(chosen)


def reading_overrides(path: Path, overrides: Sequence[str]) -> list[str]:
    """Return those that read the images as `train` would, and then the user's."""
    given = Given(split_overrides([NO_RUN_FOLDER, *overrides]), Path.cwd())
    chosen = data_overrides(path, without_epsilon(given.overrides))
    if given.is_private:  # The usual method would be refused.
        chosen = given.with_any_backbone({"method": METHOD, **chosen})
    return given.joined(chosen | _one_site(surveyed(given.resolved(chosen)), given.overrides))


def _one_site(survey: Survey, typed: Mapping[str, str]) -> dict[str, str]:
    has_sites = any(entry.site for entry in survey.train) or names(typed, *_FOR_SEVERAL_SITES)
    return {} if has_sites else {"partition.sites": "1"}


def surveyed(settings: Settings) -> Survey:
    """List the images, and say what was found."""
    if not settings.data.is_user_data:
        raise SettingsError(
            f"`fedltf train` is for your own images. For data={settings.data.type}, use "
            "`fedltf run`."
        )
    survey = survey_data(settings.data, ImageCache(cache_folder()))
    emit(Event("note", layout_text(settings.data, survey)))
    return survey


def _sizes(settings: Settings, survey: Survey) -> Sizes:
    decoded = choose_preprocessing(settings.data, survey.stats())
    digests = [each.digest for each in survey.inspected.values()]
    named = settings.model.input_size or settings.data.image_size
    bilinear = settings.model.interpolation == "bilinear"  # All the backbones ask for bicubic.

    def has_room(backbone: Backbone) -> bool:
        stored = replace(
            decoded,
            image_size=decoded.image_size if named else min(decoded.image_size, backbone.size),
            interpolation="bilinear" if bilinear else "bicubic",
        )
        return ImageCache(cache_folder()).has_room_for(digests, stored)

    return Sizes(
        machines=[(len(survey.train), choose_hardware(settings.device, settings.precision).kind)],
        labelled=sum(bool(entry.label) for entry in survey.train),
        tested=len(survey.test),
        longer_side=survey.stats().longer_side,
        has_room=has_room,
    )


def output_dir_override(path: Path, given: Mapping[str, str], method: str) -> dict[str, str]:
    """Put the run beside the image folder if runs/ would lie inside it."""
    if "output_dir" in given or not (Path.cwd() / "runs").is_relative_to(path):
        return {}
    return {"output_dir": str(unused_run_folder(path.parent / "runs", method))}
