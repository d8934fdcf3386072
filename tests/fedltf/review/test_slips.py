"""Ordinary slips on the page must save nothing that was not meant."""

import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fedltf.review.decisions import EXCLUDED, UNDECIDED, Decisions
from fedltf_core.storage.reviews import Review, read_reviews, write_reviews
from tests.support.review import LAPTOP, press, results_with_files, served, settled, tab
from tests.support.user_data import noise, save

pytestmark = pytest.mark.slow

BAG, BOOT, GIRAFFE = range(3)
IMAGES = 60


@pytest.fixture
def results(tmp_path):
    """All are labelled bag and look like boots, the first most. Rows 2, 40 and 41 are a group."""
    files = [save(tmp_path / f"{row}.png", noise((16, 16), row)) for row in range(IMAGES - 2)]
    files += [save(tmp_path / f"{row}.png", noise((2000, 8), row)) for row in (58, 59)]
    return results_with_files(
        tmp_path,
        *files,
        classes=["bag", "boot", "giraffe"],
        suggested=[BOOT] * 58 + [BAG] * 2,
        predicted=[BOOT] * 58 + [BAG] * 2,
        scores=[*np.linspace(0.99, 0.6, 58), 0.2, 0.1],
        groups=[2 if row in (40, 41) else row for row in range(IMAGES)],
        sites=["north", "south"] * 30,
        unseen=[True] * IMAGES,
    )


def saved(results):
    labels = Decisions(results.predictions, results.reviews_file).labels
    return {row: label for row, label in enumerate(labels.tolist()) if label != UNDECIDED}


def on_stage(page):
    return page.eval_on_selector_all(
        "#viewer img, #tiles img", "all => all.map(x => Number(x.dataset.row))"
    )


def centre(page, selector):
    (target := page.locator(selector).first).scroll_into_view_if_needed()
    box = target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def idle(page):
    """Wait for the page, with no time for a look."""
    page.locator("body[aria-busy=false]").wait_for()


def double_click(page, selector):
    """A slow one: the next image has been there for long when the second click comes."""
    page.mouse.move(*centre(page, selector))
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        settled(page)


def test_in_the_grid_a_bouncing_key_acts_once_and_a_resize_keeps_a_skip(browser, results):
    def bounce(key):
        for _ in range(2):
            page.keyboard.press(key)
            idle(page)
        settled(page)

    with served(results) as url, tab(browser, url) as page:
        press(page, "g", "k")
        bounce("x")
        assert saved(results) == {0: BAG, 1: EXCLUDED}
        bounce("u")
        press(page, "/")
        bounce("Enter")
        assert saved(results) == {0: BAG}

        last = (tiles := on_stage(page))[-1]
        press(page, *["ArrowRight"] * len(tiles), "s")
        for size in ({"width": 800, "height": 600}, LAPTOP):
            page.set_viewport_size(size)
            page.wait_for_timeout(100)
            assert (last in on_stage(settled(page))) == (size == LAPTOP)
        press(page, "Enter")
        assert list(saved(results)) == tiles[:-1]


def test_a_double_click_or_a_bouncing_key_decides_one_image(browser, results):
    with served(results) as url, tab(browser, url) as page:
        for action in ("keep", "accept", "exclude"):
            double_click(page, f"[data-action={action}]")
        double_click(page, "[data-action=pick]")
        double_click(page, "#class-2")
        assert saved(results) == {0: BAG, 1: BOOT, 2: EXCLUDED, 3: GIRAFFE}

        for key in "ka":
            page.keyboard.press(key)
            idle(page)
        assert (len(saved(results)), on_stage(page)) == (5, [5])
        assert "not saved" in page.inner_text("#status")

        press(settled(page), "g")
        double_click(page, "[data-action=confirm]")
        assert list(saved(results)) == list(range(20))

        page.keyboard.type("cgi")
        for _ in range(2):  # The second would confirm the page.
            page.keyboard.press("Enter")
            idle(page)
        assert list(saved(results)) == list(range(21))


def test_in_a_spot_check_neither_a_double_click_nor_a_delete_too_many_answers(browser, results):
    with served(results, spot_check=10) as url, tab(browser, url) as page:
        (first,) = on_stage(page)
        double_click(page, "#class-1")
        (second,) = on_stage(page)
        double_click(page, "[data-action=exclude]")
        (third,) = on_stage(page)
        press(page, "b", "Home", "Delete", "Delete", "g", "i", "Enter")

        assert saved(results) == {first: BOOT, second: EXCLUDED, third: GIRAFFE}


@pytest.mark.parametrize("keys", ["c", "gc"])
def test_keys_belong_to_the_open_picker_wherever_was_clicked(browser, results, keys):
    with served(results) as url, tab(browser, url) as page:
        press(page, *keys)
        for place in ("#stage", "h1"):
            page.mouse.click(*centre(page, place))
        expected = int(settled(page).inner_text("#path").removesuffix(".png"))
        press(page, *"giraffe", "Enter")

        assert saved(results) == {expected: GIRAFFE}


def test_the_grid_saves_each_mark_and_keeps_its_place(browser, results):
    with served(results) as url, tab(browser, url) as page:
        page.select_option("#site", label="south")
        press(settled(page), "g", "Enter", "k", "s", "x")
        confirmed = dict.fromkeys(range(1, 30, 2), BOOT)
        assert saved(results) == confirmed | {31: BAG, 35: EXCLUDED}
        tiles = page.locator(".tile").all_inner_texts()

        page.reload()
        assert settled(page).locator(".tile").all_inner_texts() == tiles
        assert (page.input_value("#site"), page.locator(".saved").count()) == ("1", 2)
        press(page, "u")
        assert saved(results) == confirmed | {31: BAG}

        page.click(".tile[aria-current=true]")
        assert (on_stage(settled(page)), saved(results)) == ([35], confirmed | {31: BAG})
        press(page, "Escape", "ArrowRight", "g")
        assert on_stage(page) == [37]


def test_earlier_decisions_are_found_and_paged_without_a_write(browser, results):
    names = ["bag", "boot", "giraffe"]
    write_reviews(results.reviews_file, [Review(f"{n}.png", names[n % 3]) for n in range(40)])
    before = results.reviews_file.read_bytes()
    with served(results) as url, tab(browser, url) as page:
        page.select_option("#show", "reviewed")
        press(settled(page), "ArrowRight", "ArrowRight", "ArrowLeft")
        assert on_stage(page) == [38]
        press(page, "g", "Enter", "PageDown", "PageUp")
        assert on_stage(page) == list(range(23, 8, -1))
        page.select_option("#show", "kept")
        assert on_stage(settled(page)) == list(range(39, -1, -3))
        page.select_option("#show", "relabelled")
        page.select_option("#label", label="giraffe")
        press(settled(page), "/", "2", ".")
        assert on_stage(page) == [32, 2]
    assert results.reviews_file.read_bytes() == before


def zoom_of(page):
    matrix = "x => new DOMMatrix(x.style.transform)"
    return page.eval_on_selector("#viewer img", f"x => (m => [m.a, m.e, m.f])(({matrix})(x))")


class Keyboard:
    KEYS = {  # noqa: RUF012
        "keep": "k",
        "accept": "a",
        "exclude": "x",
        "skip": "s",
        "undo": "u",
        "grid": "g",
        "group": "w",
        "close": "Escape",
        "confirm": "Enter",
        "previous": "ArrowLeft",
    }

    def __init__(self, page):
        self.page = page

    def do(self, action):
        press(self.page, self.KEYS[action])

    def pick(self, name):
        press(self.page, "c", *name, "Enter")

    def tab_to(self, selector):
        for _ in range(40):
            if self.page.evaluate("s => document.activeElement.matches(s)", selector):
                return
            press(self.page, "Tab")
        pytest.fail(f"Tab does not reach {selector}")

    def open_example(self):
        self.tab_to("#given [data-action=open]")
        press(self.page, "Enter")

    def open_tile(self):
        press(self.page, "o")

    def zoom_and_pan(self):
        press(self.page, "+", "+", "ArrowDown")

    def brighten(self):
        self.tab_to("#brightness")
        press(self.page, "End")


class Mouse:
    def __init__(self, page):
        self.page = page

    def hit(self, selector, **options):
        self.page.click(selector, **options)
        settled(self.page)

    def do(self, action):
        self.hit(f"[data-action={action}]")

    def pick(self, name):
        self.do("pick")
        self.hit(f"li:text-is('{name}')")

    def open_example(self):
        self.hit("#given [data-action=open]")

    def open_tile(self):
        self.hit(".tile[aria-current=true]")

    def zoom_and_pan(self):
        x, y = centre(self.page, "#viewer")
        self.page.mouse.move(x, y)
        self.page.mouse.wheel(0, -400)
        self.page.locator("#viewer.zoomed").wait_for()
        self.page.mouse.down()
        self.page.mouse.move(x, y - 50)
        self.page.mouse.up()

    def brighten(self):
        box = self.page.locator("#brightness").bounding_box()
        self.hit("#brightness", position={"x": box["width"] - 1, "y": box["height"] / 2})


class Touch(Mouse):
    def hit(self, selector, **options):
        self.page.tap(selector, **options)
        settled(self.page)

    def zoom_and_pan(self):
        x, y = centre(self.page, "#viewer")
        session = self.page.context.new_cdp_session(self.page)
        for gesture in ([(-20, 20), (-40, 40), (-60, 60)], [(0,), (-30,), (-60,)]):
            kinds = "touchStart", "touchMove", "touchMove", "touchEnd"
            for kind, fingers in zip(kinds, [*gesture, ()], strict=True):
                points = [{"x": x, "y": y + each, "id": n} for n, each in enumerate(fingers)]
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


@pytest.mark.parametrize("hand", [Keyboard, Mouse, Touch])
def test_every_job_can_be_done_by_one_means_alone(browser, results, hand):
    write_reviews(results.reviews_file, [Review("41.png", "", "exclude")])
    with served(results) as url, tab(browser, url, has_touch=hand is Touch) as page:
        user = hand(page)
        user.open_example()
        assert on_stage(page) == [58]
        user.zoom_and_pan()
        page.wait_for_function("() => document.querySelector('#viewer img').naturalHeight == 2000")
        scale, _, down = zoom_of(page)
        assert (scale > 2, down < -20) == (True, True)
        user.brighten()
        assert "brightness(4)" in page.eval_on_selector(
            "#viewer img", "x => getComputedStyle(x).filter"
        )
        press(page, "k")
        assert saved(results) == {41: EXCLUDED}
        user.do("close")

        for action in ("keep", "skip", "previous", "exclude", "undo", "accept", "group"):
            user.do(action)
        assert on_stage(page) == [2, 40]
        user.pick("giraffe")
        assert saved(results) == {0: BAG, 1: BOOT, 2: GIRAFFE, 40: GIRAFFE, 41: EXCLUDED}

        user.do("grid")
        user.open_tile()
        assert on_stage(page) == [3]
        for action in ("exclude", "confirm"):
            user.do(action)
        assert [saved(results).get(row) for row in (3, 4, 17, 18)] == [EXCLUDED, BOOT, BOOT, None]


def test_many_long_names_can_be_picked_and_told_apart_on_a_small_laptop(browser, results):
    stem = "Diabetic retinopathy of the left eye, non-proliferative, grade"
    classes = [f"{stem} {number}" for number in range(80)]
    results = replace(results, predictions=replace(results.predictions, classes=classes))
    small = {"width": 1366, "height": 625}
    with served(results) as url, tab(browser, url, small) as page:
        Mouse(page).pick(classes[79])
        assert saved(results) == {0: 79}
        page.select_option("#show", "reviewed")
        decision = settled(page).locator("#decided").bounding_box()
        assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).id", [
            decision["x"] + 20, decision["y"] + decision["height"] - 5
        ]) == "decided"  # fmt: skip

        press(page, "g")
        assert page.eval_on_selector_all(
            ".tile",
            """all => all.map(x => x.scrollWidth <= x.clientWidth
                && x.scrollHeight <= x.clientHeight
                && x.querySelector('img').clientHeight > 100)""",
        ) == [True]


def test_an_old_tab_says_what_to_do(browser, results):
    with served(results) as url, tab(browser, url.replace("secret", "old")) as page:
        assert page.inner_text("body").split("\n")[-1] == (
            "This address is old or cut short. Open the one that fedltf review last printed."
        )


def test_a_lost_image_is_never_confirmed(browser, results):
    Image.new("L", (8, 8)).save(results.predictions.files[1])
    with served(results) as url, tab(browser, url) as page:
        press(page, "s", "k", "ArrowLeft", "g", "Enter")

    assert sorted(saved(results)) == [0, *range(2, 15)]


# What the page had on screen, and for how long, whenever it asked for a decision to be saved.
WITNESS = """
const [fetchAsBefore, since] = [fetch, new Map()];
const look = () => {
  const pictures = [...document.querySelectorAll("#viewer img, #tiles img")];
  const rows = pictures.filter((x) => x.checkVisibility()).map((x) => x.dataset.row);
  for (const row of since.keys()) if (![...rows, ...staying()].includes(row)) since.delete(row);
  for (const row of rows) if (!since.has(row)) since.set(row, window.skew);
  return rows;
};
const staying = () => JSON.parse(sessionStorage.secret ?? "{}").place?.rows.map(String) ?? [];
new MutationObserver(look).observe(document, { childList: true, subtree: true });
window.fetch = (address, options) => {
  if (address.includes("decide")) {
    const rows = look();
    for (const row of Object.keys(JSON.parse(options.body).labels)) {
      witness(Number(row), rows.includes(row) && window.skew - since.get(row) >= 300);
    }
  }
  return fetchAsBefore(address, options);
};
"""
KEYS = [*"kkaaxscugwo+ b", "Enter", "Enter", "Escape", "Delete", "Control+z", "PageUp"]
KEYS += [f"Arrow{way}" for way in ("Left", "Right", "Down")]


@pytest.mark.parametrize(("seed", "spot_check"), [(0, None), (2, 40)])
def test_random_input_saves_only_what_was_on_screen(browser, results, seed, spot_check):
    draws, witnessed = random.Random(seed), []
    with served(results, spot_check) as url, tab(browser, url, LAPTOP) as page:
        page.expose_function("witness", lambda *said: witnessed.append(said))
        page.add_init_script(WITNESS)
        page.reload()
        for _ in range(120):
            idle(page)
            page.evaluate("x => window.skew += x", draws.choice([0, 100, 500, 2500, 2500]))
            if (kind := draws.random()) < 0.04:
                page.reload()
            elif kind < 0.1 and not spot_check:
                page.select_option("#show", draws.choice(["waiting", "waiting", "reviewed"]))
            elif kind < 0.55:
                page.keyboard.press(draws.choice(KEYS))
            else:
                targets = page.locator("[data-action]:visible, #viewer:visible")
                box = targets.nth(draws.randrange(targets.count())).bounding_box()
                page.mouse.click(box["x"] + 9, box["y"] + 9, click_count=draws.choice([1, 1, 2]))
            idle(page)

            standing = saved(results)
            if spot_check:
                assert page.inner_text("#counts").startswith(f"{len(standing)} of 40 answered")
                continue
            ticked, current = page.evaluate(
                """() => [[...document.querySelectorAll('.tile')].map(x =>
                    [Number(x.dataset.value),
                     x.matches('.saved') && x.querySelector('bdi + bdi').textContent]),
                    work.hidden ? null : [parseInt(path.textContent), decided.textContent]]"""
            )
            names = ["bag", "boot", "giraffe", "Left out"]
            assert ticked == [[row, row in standing and names[standing[row]]] for row, _ in ticked]
            if current:
                said = (
                    [*names[:3], "excluded"][standing[current[0]]] if current[0] in standing else ""
                )
                assert current[1].rpartition(" ")[2] == said

    written = {int(r.path.removesuffix(".png")) for r in read_reviews(results.reviews_file)}
    assert len(written) >= 5
    assert written == {row for row, _ in witnessed}
    assert all(was_seen for _, was_seen in witnessed)
