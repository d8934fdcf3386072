"""The page in Chromium, served by the real command."""

import psutil
import pytest

import fedltf
from fedltf.review.results import find_results
from fedltf.review.spot_check import draw_spot_check
from fedltf_core.storage.reviews import Review, match_reviews, read_reviews, write_reviews
from tests.support.review import TABLET, press, serving, settled, tab
from tests.support.user_data import all_suspects, snapshot

pytestmark = pytest.mark.slow


def shown(page):
    """Return the image's path, its given label and the suggestion."""
    return [page.inner_text(each) for each in ("#path", "#given bdi", "#suggested bdi")]


def standing(run):
    images = find_results(run).predictions
    matches = match_reviews(read_reviews(run / "reviews.csv"), images.paths, images.digests)
    return {review.path: review.label for review in matches.by_row.values()}


def test_a_review_by_keyboard_survives_a_kill_and_is_trained_on(browser, trained, run, tmp_path):
    images_before, decided = snapshot(trained.images), {}
    with serving(run) as (process, url), tab(browser, url) as page:
        listening = [c for c in psutil.Process(process.pid).net_connections() if not c.raddr]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        assert page.evaluate("document.querySelector('#stage img').naturalWidth") == 28
        path, decided[path], _ = shown(page)
        press(page, "k")
        path, _, decided[path] = shown(page)
        press(page, "a")
        skipped = shown(page)[0]
        press(page, "s")
        path, *_ = shown(page)
        press(page, "x", "u")
        assert shown(page)[0] == path
        decided[path] = trained.classes[2]
        press(page, "c", "Enter", *"ser e", "Enter")  # The letters are no commands while typed.
        decided[shown(page)[0]] = ""
        press(page, "x")
        undone = shown(page)[0]
        press(page, "a")
        page.reload()
        press(settled(page), "Control+z")

        process.kill()
        process.wait()
        press(page, "k")
        assert "not saved" in page.inner_text("#error")
        assert shown(page)[0] == undone
    assert standing(run) == decided

    with serving(run) as (process, url), tab(browser, url, TABLET) as page:
        assert shown(page)[0] == skipped
        press(page, "/", "Shift+Tab", "ArrowDown", "Escape")  # Show: Reviewed.
        for path, label in reversed(decided.items()):
            assert shown(page)[0] == path
            assert page.inner_text("#decided").endswith(f" {label or 'excluded'}")
            press(page, "s")
        assert page.inner_text("#end-title") == "No more decisions to show"
        process.terminate()
        assert "Images reviewed: 4." in process.communicate()[0]
        assert process.returncode == 0

    reviews = f"data.reviews={run / 'reviews.csv'}"
    again = fedltf.run(*trained.overrides, reviews, f"output_dir={tmp_path / 'again'}", quiet=True)
    after = {row["path"]: row for row in all_suspects(again.folder) if row["path"] in decided}
    assert {
        path: (row["given_label"].lstrip("'"), row["flagged"]) for path, row in after.items()
    } == {path: (label, "false") for path, label in decided.items() if label}
    assert snapshot(trained.images) == images_before


def test_the_grid_confirms_many_and_a_second_tab_loses_none_of_them(browser, run):
    with (
        serving(run, "--goal", "model") as (_, url),
        tab(browser, url) as page,
        tab(browser, url, TABLET) as other,
    ):
        assert "least sure" in page.inner_text("#explanation")
        page.select_option("#site", label="<b>south")
        press(settled(page), "g")
        paths = [tile.get_attribute("title") for tile in page.locator(".tile").all()]
        press(page, "x", "s")
        suggestion = shown(page)[2]
        press(page, "k", "ArrowLeft", " ")
        names = page.locator(".tile bdi:last-child").all_inner_texts()
        assert standing(run) == {paths[0]: "", paths[2]: suggestion}
        press(page, "Enter")

        expected = {paths[0]: "", **dict(zip(paths[2:], names[2:], strict=True))}
        assert standing(run) == expected
        assert (len(paths), expected[paths[2]]) == (10, suggestion)
        assert all(path.startswith("<b>south/") for path in paths)

        other.select_option("#site", label="north")
        path, label, _ = shown(settled(other))
        other.click("text=Keep")
        settled(other)
        assert standing(run) == expected | {path: label}
        press(page, *"uuuuu")
        assert standing(run) == {path: label}


def test_an_undo_brings_the_grid_back_as_it_was(browser, run):
    def tiles():
        return [(t.get_attribute("title"), t.inner_text()) for t in page.locator(".tile").all()]

    with serving(run) as (_, url), tab(browser, url) as page:
        press(page, "g", "x", "s", "a")
        before = tiles()
        press(page, "Enter", "u")
        assert tiles() == before
        press(page, "Enter")
        assert set(standing(run)) == {path for path, _ in before} - {before[1][0]}


def test_a_spot_check_hides_label_and_prediction_until_its_result(browser, run):
    images = find_results(site := run / "sites/north").predictions
    rows = draw_spot_check(images, 4)
    answers = [images.predicted[row] for row in rows[:3]] + [(images.predicted[rows[3]] + 1) % 3]
    with serving(site, "--spot-check", 4) as (process, url), tab(browser, url) as page:
        assert "scan" not in page.content()
        assert page.locator("img").count() == 1
        assert page.locator("[aria-selected=true]").count() == 0
        press(page, "Enter", "Delete", "Enter", "Control+z")
        for answer in answers:
            assert "%" not in page.inner_text("body")
            page.keyboard.type(images.classes[answer][:4])
            press(page, "Enter")

        result = "spot check of 4 held-out images, the accuracy is 75% (95% interval 30% to 95%)."
        assert result in page.inner_text("#result")
        process.terminate()
        assert result in process.communicate()[0]
        assert "speaks only for north" in page.inner_text("#result")
        press(page, "Control+z")
        assert page.inner_text("#error").endswith(f"fedltf review '{site}' --spot-check 4")
    assert [review.kind for review in read_reviews(run / "reviews.csv")][-4:] == ["spot_check"] * 4


def test_a_later_run_shows_a_correction_as_made_and_brings_an_excluded_image_back(
    browser, trained, run, tmp_path
):
    bag, boot, _ = trained.classes
    gone, corrected = f"north/{bag}/scan0.png", f"north/{bag}/scan1.png"
    write_reviews(run / "reviews.csv", [Review(gone, "", "exclude"), Review(corrected, boot)])
    reviews, again = f"data.reviews={run / 'reviews.csv'}", tmp_path / "again"
    fedltf.run(*trained.overrides, reviews, f"output_dir={again}", quiet=True)
    assert gone not in find_results(again).predictions.paths

    with serving(again) as (_, url), tab(browser, url) as page:
        page.select_option("#show", "relabelled")
        assert settled(page).inner_text("#decided") == f"Your decision: {bag} → {boot}"
        assert "likely to be wrong" not in page.inner_text("aside")
        page.select_option("#show", "excluded")
        assert settled(page).inner_text("#path") == gone
        assert page.evaluate("document.querySelector('#viewer img').naturalWidth") == 28
        press(page, "k")

    assert {r.path: r.label for r in read_reviews(again / "reviews.csv")}[gone] == bag
