"""The page as Chromium shows it."""

import shutil

import pytest
from PIL import Image

from bridge.inspect.report import write_report
from harness.inspection import sample, write_lines, write_run

pytestmark = pytest.mark.slow

MARKUP = "\n</pre></style><script>document.title = 'ran'</script><img src=missing.png> {{ 7 * 7 }} &amp; <|im_end|>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium or google-chrome on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


def write_example(path, lr):
    lines = [{"step": step, "loss": 1 / (lr * step), "tokens": 100, "seconds": 0.5} for step in range(1, 21)]
    folder = write_run(path, lines, {"optimizer": {"lr": lr}, "train": {"preview": [MARKUP]}})
    write_lines(folder / "samples.jsonl", [sample(20, "long" * 200, MARKUP, **{"<b>score": 1})])
    (folder / "previews").mkdir()
    frames = [Image.new("RGB", (800, 400), colour) for colour in ("red", "blue")]
    frames[0].save(folder / "previews/step-20-1.gif", save_all=True, append_images=frames[1:], duration=100)
    return folder


@pytest.fixture
def page(browser, tmp_path):
    report = write_report([write_example(tmp_path / "<i>slow", 1), write_example(tmp_path / "fast", 2)])
    page = browser.new_page()
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert [url for url in fetched if not url.startswith("data:")] == [report.as_uri()]
    assert complaints == []


def test_text_stays_text(page):
    assert page.locator(".reply pre").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator("header label b").all_text_contents() == ["<i>slow", "fast"]
    assert page.locator("script, i, img:not([src^='data:'])").count() == 0
    assert page.title() == "2 runs"


def test_a_falling_loss_is_drawn_falling_and_pointing_reads_it(page):
    plot = page.locator("[data-metric=loss] .plot")
    plot.scroll_into_view_if_needed()
    on_screen = "line => [...line.points].map(point => point.matrixTransform(line.getScreenCTM()).y)"
    depths = plot.locator(".run-0 polyline").evaluate(on_screen)
    assert depths == sorted(set(depths))

    box = plot.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 10)
    readings = [text.split() for text in plot.locator("tr:visible").all_inner_texts()]
    assert readings == [["<i>slow", "step", "5", "0.2"], ["fast", "step", "5", "0.1"]]


def test_a_run_can_be_hidden(page):
    assert page.locator("#differences td:visible").all_inner_texts() == ["1", "2"]
    page.get_by_label("<i>slow").uncheck()
    assert page.locator("#differences td:visible").all_inner_texts() == ["2"]
    assert page.locator("[data-metric=loss] g:visible").count() == 1


def test_a_clip_is_decoded_at_a_small_size(page):
    sizes = page.locator("img").evaluate_all("images => images.map(image => [image.naturalWidth, image.naturalHeight])")
    assert sizes == [[384, 192], [384, 192]]


@pytest.mark.parametrize("width", [380, 1400])
def test_nothing_is_wider_than_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
