"""The rating page never loses or overwrites an answer. Every rating made here is SYNTHETIC."""

import csv
import json

import pytest
from playwright.sync_api import expect

from clseg.report.study import SCALES, rating_page

pytestmark = pytest.mark.slow

LABELS = {"format": "1", "study": "study0", "rater": "rater1"}
ROWS = [LABELS | {"item": f"item{n}", "context": "Once.", "ending": f"End {n}."} for n in (1, 2, 3)]
KEYS = {">": "Enter", "}": "ArrowRight", "<": "ArrowLeft", "^": "ArrowUp", "v": "ArrowDown", "t": "Tab"}
VERSION1 = "clseg/1/study0/rater1"
DEAF = "addEventListener('storage', event => event.stopImmediatePropagation())"
BLOCKED = "Object.defineProperty(window, 'localStorage', {get() { throw new Error('denied'); }})"
FULL = "window.setItem = Storage.prototype.setItem; Storage.prototype.setItem = () => { throw new Error('full'); }"


@pytest.fixture
def tab(browser, tmp_path):
    """Opens one more tab on the same page, after running `script` in it."""
    path, errors = tmp_path / "rater1.html", []
    path.write_text(rating_page(ROWS), encoding="utf-8")

    def opened(script=""):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.add_init_script(script)
        page.goto(path.as_uri())
        page.wait_for_selector("#progress:not(:empty)")
        return page

    with browser.new_context(offline=True, has_touch=True) as context:
        yield opened
    assert not errors


def reopen(page):
    page.reload()
    page.wait_for_selector("#progress:not(:empty)")


def press(page, keys):
    for key in keys:
        page.keyboard.press(KEYS.get(key, key))


def exported(page):
    """Each ending's five ratings, with - for a gap, and the first letter of its fault."""
    page.evaluate("() => { window.confirm = () => true; }")
    with page.expect_download() as download:
        press(page, "e")
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    return ["".join(row[scale] or "-" for scale in SCALES) + row["error"][:1] for row in rows]


def stored(page, values):
    page.evaluate("values => Object.assign(localStorage, values)", values)
    reopen(page)


@pytest.mark.parametrize("script", ["", DEAF], ids=["told", "not told"])
def test_two_tabs_keep_and_export_each_others_ratings(tab, script):
    older, newer = tab(script), tab()
    press(newer, "01230c>11111")
    older.wait_for_function("Object.keys(localStorage).length >= 12")
    press(older, "3r>>22")
    newer.wait_for_function("Object.keys(localStorage).length >= 14")
    assert exported(older) == exported(newer) == exported(tab()) == ["01230c", "11111", "22---"]


@pytest.mark.parametrize("outcome", ["resolve", "reject"])
def test_storage_is_not_touched_until_the_browser_has_answered(tab, outcome):
    page = tab(f"""
        const storage = Object.getOwnPropertyDescriptor(window, "localStorage").get.bind(window);
        window.touches = [];
        const get = () => (touches.push(!!window.answered), storage());
        Object.defineProperty(window, 'localStorage', {{get}});
        navigator.locks.query = () => new Promise((resolve, reject) => setTimeout({outcome}, 300))
            .finally(() => {{ window.answered = true; }});
    """)
    assert set(page.evaluate("touches")) == {True}


def test_a_tab_shows_what_another_tab_rates(tab):
    older, newer = tab(), tab()
    press(newer, "01230")
    expect(older.locator("#progress")).to_contain_text("1 rated")


def test_reopening_goes_on_at_the_first_gap(tab):
    page = tab()
    press(page, "33333>01")
    reopen(page)
    press(page, "232")
    reopen(page)
    press(page, "00")
    assert exported(page) == ["33333", "01232", "-----"]


@pytest.mark.parametrize(
    "keys, expected",
    [
        ("33333ttt>11", ["33333", "11---", "-----"]),
        ("ttt33333>11111>22", ["33333", "11111", "22---"]),
        ("}}33333>01230c", ["-----", "-----", "33333"]),
        ("}}33}00", ["-----", "-----", "33---"]),
        ("}}33333>^^0", ["-----", "-----", "33330"]),
        ("33333c><00000n", ["33333c", "-----", "-----"]),
        ("33333c><^^00", ["33303c", "-----", "-----"]),
        ("33333cr>33333c<va", ["33333a", "33333c", "-----"]),
        ("vv1111122", ["11111", "-----", "-----"]),
        ("33>>333>1", ["33333", "1----", "-----"]),
        ("v3333>2>", ["23333", "-----", "-----"]),
        ("c01230", ["01230c", "-----", "-----"]),
    ],
)
def test_keys_replace_an_answer_only_when_asked(tab, keys, expected):
    page = tab()
    press(page, keys)
    assert exported(page) == expected


def test_a_click_or_the_space_bar_replaces_an_answer(tab):
    page = tab()
    press(page, "33333ttt ")
    page.click("[data-field=order][value='1']")
    press(page, "2")
    assert exported(page)[0] == "03133" and "first move" not in page.inner_text("#hint")


def test_a_held_key_counts_once(tab):
    page = tab()
    press(page, "}11111<")
    for _ in range(6):
        page.keyboard.down("2")
    press(page, "0000")
    for _ in range(6):
        page.keyboard.down("Enter")
    assert "Ending 2 of 3" in page.inner_text("#progress") and exported(page) == ["20000", "11111", "-----"]


def test_version_1_progress_opens_whole_and_is_left_alone(tab):
    answers = {"item1": dict(zip(SCALES, "01230", strict=True)) | {"error": "ambiguous"}, "item2": {"fluency": "2"}}
    page, text = tab(), json.dumps({"at": 1, "answers": answers | {"item3": {}}})
    stored(page, {VERSION1: text})
    assert "Ending 2 of 3; 1 rated" in page.inner_text("#progress") and not page.inner_text("#warning")
    press(page, "1<^3")
    reopen(page)
    assert exported(page) == ["01233a", "21---", "-----"]
    assert page.evaluate("key => localStorage[key]", VERSION1) == text


@pytest.mark.parametrize("text", ['{"at": 1, "ans', "null", "[]", '{"at": -7, "answers": {"item1": {"order": 9}}}'])
def test_damaged_progress_is_named_and_the_rest_opens(tab, text):
    page = tab()
    press(page, "01")
    stored(page, {VERSION1: text, f"{VERSION1}/v2/item1/causal": "x", f"{VERSION1}/v2/at": "?"})
    press(page, "2")
    assert "damaged" in page.inner_text("#warning") and exported(page)[0] == "012--"
    assert page.evaluate("key => localStorage[key]", VERSION1) == text


@pytest.mark.parametrize("script", [BLOCKED, FULL], ids=["blocked", "full"])
def test_without_storage_the_page_warns_and_still_exports(tab, script):
    page = tab(script)
    press(page, "01230>1")
    closes = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    assert "cannot keep" in page.inner_text("#warning") and not page.evaluate(closes)
    assert exported(page) == ["01230", "1----", "-----"] and page.evaluate(closes)


def test_answers_are_stored_again_when_storage_returns_or_is_cleared(tab):
    page = tab(FULL)
    press(page, "01")
    page.evaluate("() => { Storage.prototype.setItem = window.setItem; }")
    press(page, "2")
    page.evaluate("localStorage.clear()")
    press(page, "3")
    assert not page.inner_text("#warning") and exported(tab())[0] == "0123-"


def test_the_page_starts_in_a_browser_without_locks(tab):
    page = tab("delete Navigator.prototype.locks")
    press(page, "01230")
    assert exported(page)[0] == "01230"


def test_the_instructions_come_first_and_make_way(tab):
    page = tab()
    assert page.inner_text("body").startswith("Rate story endings: instructions") and page.is_visible("text=Start")
    page.click("text=Start")
    assert not page.is_visible("text=Start")
    press(page, "1")
    assert not tab().is_visible("text=Start")


def test_on_a_phone_next_shows_the_new_ending(tab):
    page = tab()
    page.set_viewport_size({"width": 360, "height": 560})
    page.click("button:text-is('Next')")
    expect(page.locator("#ending")).to_have_text("End 2.")
    expect(page.locator("#ending")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_unfinished_export_is_questioned_and_the_end_is_announced(tab):
    page, asked, downloads = tab(), [], []
    page.on("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    page.on("download", lambda download: downloads.append(download))
    press(page, "33333>1e")
    assert not page.is_visible("#done")
    press(page, "1111>22222")
    assert page.is_visible("#done")
    with page.expect_download():
        press(page, "e")
    assert len(asked) == len(downloads) == 1 and asked[0].startswith("2 of 3 endings are not fully rated")


@pytest.mark.parametrize("height", [560, 664, 844])
def test_a_double_tap_counts_once_and_changes_no_rating(tab, height):
    page = tab()
    page.set_viewport_size({"width": 390, "height": height})
    press(page, "11111>11111>11111<")
    page.evaluate("document.getElementById('instructions').open = true")
    for name, shown in ("Start", "End 2."), ("Next", "End 3."), ("Back", "End 2."), ("Back", "End 1."):
        button = page.locator(f"button:text-is('{name}')")
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        button.scroll_into_view_if_needed()
        box = button.bounding_box()
        for _ in range(2):
            page.touchscreen.tap(box["x"] + 22, box["y"] + 22)
        page.wait_for_timeout(550)
        assert page.inner_text("#ending") == shown
    page.tap("[data-field=order][value='3']")
    assert exported(page) == ["11311", "11111", "11111"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("width, height", [(390, 400), (900, 300)])
def test_in_a_short_window_the_view_follows_the_cursor(tab, width, height):
    page = tab()
    page.set_viewport_size({"width": width, "height": height})
    for key in "33>333^^^^^>1":
        press(page, key)
        if key == ">" and "End 2." in page.inner_text("#ending"):
            expect(page.locator("#context")).to_be_in_viewport(ratio=0.99)
            continue
        line, ending, bar = (page.locator(name).bounding_box() for name in (".current", "#ending", "#bar"))
        assert ending["y"] >= 0
        assert line["y"] >= ending["y"] + ending["height"] - 1
        assert line["y"] + line["height"] <= bar["y"] + 1 <= height
