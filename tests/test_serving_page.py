"""The page and the API docs, in Chromium."""

import shutil

import pytest
from serving_support import KEY, sdoh_serve

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def server(tiny_cascade):
    with sdoh_serve(tiny_cascade) as client:
        yield client


@pytest.fixture
def page(server):
    """A tab that must ask for nothing from another host, and must raise no error."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked, errors = browser.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert [url for url in asked if not url.startswith((server.url, "data:", "blob:"))] == []
    assert errors == []


def test_findings_are_marked_and_the_note_stays_text(page, server):
    note = "🙂🙂 <img src=x onerror=alert(1)> <b>&amp;</b>\n\nShe is homeless. He has a cough. He is married."
    page.goto(server.url)
    page.fill("#note", note)
    page.click("#find")
    page.fill("#key", KEY)  # the field appears once the server asks for a key
    page.click("#find")
    page.wait_for_selector("mark")

    marked = page.locator("#marked")
    assert marked.text_content() == note
    assert marked.locator("img, b").count() == 0
    assert marked.locator("mark").all_text_contents()[-2:] == ["She is homeless.", "He is married."]
    assert marked.locator("mark.adverse").all_text_contents()[-1] == "She is homeless."
    labels = marked.locator(".chip").evaluate_all("chips => chips.map(chip => chip.dataset.label)")
    assert labels[-2:] == ["housing: undomiciled ▲ adverse", "relationship: married"]
    colours = marked.locator("mark").evaluate_all("all => all.map(m => getComputedStyle(m).backgroundColor)")
    assert colours[-1] != colours[-2]

    page.fill("#key", "a-wrong-key")
    page.click("#find")
    page.wait_for_selector("#status.failed")
    assert not marked.is_visible()


def test_the_api_docs_render(page, server):
    page.goto(f"{server.url}/docs")
    page.wait_for_selector(".opblock")
    paths = page.locator(".opblock-summary-path").all_text_contents()
    assert paths == ["/v1/score", "/v1/classify", "/healthz", "/metrics"]
    assert page.get_by_role("button", name="Authorize", exact=True).is_visible()
