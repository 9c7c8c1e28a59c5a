"""The explorer and the embedding report, in a real browser."""

import shutil
import socket

import pytest

import tokattn
from tokattn import UserError, explore
from tokattn.units import human_bytes

pytest.importorskip("gradio")
playwright = pytest.importorskip("playwright.sync_api")
AWKWARD = "=a, <script>alert(1)</script> ${2*3} {{b}} `c` <|endoftext|>"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A page that must neither run the text nor ask another machine for anything."""
    page, surprises = browser.new_page(), []

    def refuse(route):
        surprises.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(("http://127.0.0.1:", "file:")), refuse)
    page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert not surprises


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr(explore, "DEFAULT_TOKENIZERS", ["missing.json"])
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "True")
    app = explore.launch("tiny")
    yield app
    app.close()


@pytest.mark.slow
def test_typing_choosing_clicking_and_estimating(page, app):
    assert app.local_url.startswith("http://127.0.0.1:") and not app.share and not app.analytics_enabled
    page.goto(app.local_url)
    playwright.expect(page.locator("#tokenizers")).to_contain_text("is not a file")
    page.get_by_label("Text", exact=True).fill(AWKWARD)
    chips, panel = page.locator("#vectors label"), page.locator("#vectors .panel:visible")
    playwright.expect(chips).to_have_text(list(AWKWARD.replace(" ", "␣")))
    chips.nth(1).click()
    playwright.expect(panel).to_contain_text("ID 97")
    playwright.expect(panel).to_contain_text("rotated query")
    page.get_by_label("sinusoidal").check()
    playwright.expect(panel).to_contain_text("position vector")

    page.get_by_label("Tokenizers").fill("bytes")
    page.keyboard.press("Enter")
    playwright.expect(page.locator("#tokenizers")).to_contain_text(f"bytes: {len(AWKWARD)} tokens")
    page.keyboard.press("Escape")

    page.get_by_role("tab", name="Estimate").click()
    page.get_by_label("Context").fill("32768")
    playwright.expect(page.locator("#estimate")).to_contain_text("4.29 GB")  # 131,072 bytes a token
    page.get_by_label("Hardware").click()
    page.get_by_role("option", name="l4").click()
    memory = tokattn.estimate("llama-3.1-8b", hardware="l4").device_memory_bytes
    playwright.expect(page.locator("#estimate tr", has_text="device memory")).to_contain_text(
        human_bytes(memory)
    )
    page.get_by_label("Context").fill("0")
    playwright.expect(page.locator("#estimate")).to_contain_text("context=0 must be")


def test_a_click_in_the_report_shows_that_tokens_id_and_vectors(page, run):
    results = run("embedding", "model=tiny", "position=sinusoidal", f"text={AWKWARD}")
    page.goto((results.folder / "report.html").as_uri())
    page.locator("label.chip").nth(4).click()
    panel = page.locator(".panel:visible")
    playwright.expect(panel).to_contain_text("ID 60")
    playwright.expect(panel).to_contain_text(f"{results.table.input[4][0]:.4g}, ")
    assert [image.evaluate("image => image.naturalWidth") for image in panel.locator("img").all()] == [
        256
    ] * 3


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="another port"):
        explore.launch("tiny", port=taken.getsockname()[1])
