"""The server's page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.helpers import save_colour_model, swatch
from tests.server.serving import running

LABELS = ("<b>x</b>", "green", "blue")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_colour_model(tmp_path_factory.mktemp("page") / "paints.onnx", labels=LABELS)


@pytest.fixture(scope="module")
def url(model):
    with running(model, "--workers", "1") as (_, port):
        yield f"http://127.0.0.1:{port}/"


@pytest.fixture
def page(browser, url):
    page, urls = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(url)
    yield page
    assert all(each.startswith(("http://127.0.0.1:", "data:")) for each in urls)
    page.close()


def pick(page, colour, name="a.png"):
    swatch(colour, name)
    page.set_input_files("#file", name)


def expect_answer(page, label):
    expect(page.locator("#result:visible td").first).to_have_text(label)
    expect(page.get_by_role("status")).to_contain_text(label)
    expect(page.locator("#error")).to_be_empty()


def test_it_names_the_model_and_shows_what_that_saw(page):
    expect(page.locator("h1")).to_have_text("paints")
    expect(page.locator("#classes")).to_have_text(", ".join(LABELS))
    pick(page, "red")
    expect_answer(page, "<b>x</b>")
    assert page.evaluate("async () => { await seen.decode(); return seen.naturalWidth }") == 8
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_dropped_picture_replaces_the_name_and_the_answer(page):
    pick(page, "blue")
    expect_answer(page, "blue")
    for content, name in ((swatch("green"), "dropped.png"), (b"x", "text")):
        script = """([bytes, name]) => {
            const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], name)); return d }"""
        page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(script, [list(content), name])})
        expect(page.locator("#name")).to_have_text(name)
        if name != "text":
            expect_answer(page, "green")
    expect(page.locator("#error")).to_contain_text("not a picture")


def test_an_edited_file_can_be_picked_again(page):
    for colour in ("blue", "green"):
        pick(page, colour)
        expect_answer(page, colour)
        assert page.evaluate("file.value") == ""  # a browser reports no change while the input holds that path


@pytest.mark.parametrize("failure", [lambda r: r.abort(), lambda r: r.fulfill(status=502, body="<h1>Bad Gateway</h1>")])
def test_an_unreachable_server_can_be_tried_again(page, failure):
    page.route("**/predict*", failure, times=1)
    pick(page, "blue")
    expect(page.locator("#error")).to_contain_text("Cannot reach the server")
    page.get_by_role("button", name="Try again").click()
    expect_answer(page, "blue")


def test_a_late_failure_of_an_earlier_picture_is_ignored(page):
    held = []
    page.route("**/predict*", lambda route: held.append(route), times=1)
    with page.expect_request("**/predict*"):
        pick(page, "green")
    pick(page, "blue", "b.png")
    expect_answer(page, "blue")
    held[0].abort()
    page.wait_for_timeout(100)
    expect_answer(page, "blue")


def test_a_slow_upload_shows_work_and_times_out(page):
    page.clock.install()
    page.route("**/predict*", lambda _: None)
    with page.expect_request("**/predict*"):
        pick(page, "blue")
    expect(page.locator("#busy")).to_be_visible()
    page.clock.fast_forward(31_000)
    expect(page.locator("#error")).to_contain_text("Timed out")
    expect(page.locator("#busy")).to_be_hidden()


def test_the_camera(page):
    page.get_by_role("button", name="Use the camera").click()
    expect_answer(page, "green")
    page.get_by_role("button", name="Stop the camera").click()
    expect(page.locator("video")).to_be_hidden()


def test_the_key(page, model):
    with running(model, "--workers", "1", "--api-key", "clé 100%") as (_, port):
        page.goto(f"http://127.0.0.1:{port}/")
        pick(page, "blue")
        expect(page.locator("#error")).to_have_text("This server needs an API key.")
        page.fill("#key", "wrong")
        page.get_by_role("button", name="Use this key").click()
        expect(page.locator("#error")).to_have_text("That key was not accepted.")
        expect(page.locator("#key")).to_be_focused()
        page.fill("#key", " clé 100%")
        page.press("#key", "Enter")
        expect_answer(page, "blue")
        expect(page.locator("h1")).to_have_text("paints")
