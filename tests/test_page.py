"""The review page, in Chromium. A missing browser is an error in CI, and a skip elsewhere."""

import os
import re
import shutil

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from servers import MARKUP_NAME, start_server, train_drug_run

from neuralkg_sf.server.access import TOKEN_VARIABLE

BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
TOKEN = "0123456789+abcdef/="
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (executable_path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def run_path(tmp_path_factory):
    return train_drug_run(tmp_path_factory.mktemp("page")).path


@pytest.fixture
def arguments(run_path, tmp_path):
    return [run_path, "--decisions", tmp_path / "decisions.sqlite", "--list_size", 25]


@pytest.fixture
def url(arguments):
    with start_server(*arguments) as url:
        yield url


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a CSP violation or a request to another host."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line))
        page.on("request", lambda item: "//127.0.0.1:" in item.url or problems.append(item))
        yield page
    assert problems == []


def press_tab_until(page, locator, key="Tab"):
    """Move the focus to `locator` by keyboard."""
    expect(locator).to_be_visible()
    for _ in range(20):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press(key)
    raise AssertionError(f"{key} does not reach {locator}.")


def expect_decision(row, button_name):
    expect(row.get_by_role("button", pressed=True)).to_have_text(
        [button_name] if button_name else []
    )


def test_entity_shows_facts_and_draws_paths(url, page):
    page.goto(url)
    page.get_by_role("searchbox").fill("DRUG 0")
    page.get_by_role("link", name="drug 0").click()
    known = page.get_by_role("region", name="Known facts").locator(".fact")
    expect(known).to_have_text([re.compile(r"%drug 0 inhibits enzyme 0")])
    predicted = page.get_by_role("region", name="Predicted facts").locator(".fact").first
    expect(predicted).to_contain_text(re.compile(r"%drug 0 treats disease 0"))
    predicted.get_by_role("button", name="Evidence").click()
    figure = predicted.get_by_role("figure", name="Supporting paths")
    expect(figure.locator("bdi")).to_have_text(
        ["drug 0", "inhibits", "enzyme 0", "<b>causes</b>", "disease 0"]
    )
    boxes = [item.bounding_box() for item in figure.locator(".node, .edge").all()]
    assert [box["x"] for box in boxes] == sorted({box["x"] for box in boxes})
    figure.get_by_role("link", name="enzyme 0").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("enzyme 0")
    page.go_back()
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("DRUG 0")


def test_names_stay_text(url, page):
    page.goto(url)
    page.get_by_role("searchbox").fill("<img")
    page.get_by_role("searchbox").press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP_NAME)
    row = page.get_by_role("region", name="Known facts").locator(".fact", has_text="treats")
    row.get_by_role("button", name="Evidence").click()
    expect(row.get_by_role("figure")).to_contain_text(MARKUP_NAME)
    row.get_by_role("button", name="Accept").click()
    expect_decision(row, "Accept")
    expect(page.locator("img, b")).to_have_count(0)
    page.goto(f"{url}/#view=entity&name=<b>nobody</b>")
    expect(page.locator("main")).to_contain_text("Unknown entity '<b>nobody</b>'")


def test_review_by_keyboard_alone(url, page):
    page.goto(url)
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.keyboard.type("disease 7")
    page.keyboard.press("ArrowDown")
    expect(page.get_by_role("link", name="disease 7")).to_be_focused()
    press_tab_until(page, page.get_by_role("link", name="Missing facts"), "Shift+Tab")
    page.keyboard.press("Enter")
    rows = page.locator(".fact")
    press_tab_until(page, rows.first)
    page.keyboard.type("arake")  # Accept, reject, accept; then go back and open the evidence.
    expect(rows.nth(2).get_by_role("button", name="Evidence", expanded=True)).to_be_visible()
    expect_decision(rows.nth(2), "Accept")
    page.keyboard.press("u")
    page.keyboard.press("Alt+a")
    for index, button_name in enumerate(["Accept", "Reject", None]):
        expect_decision(rows.nth(index), button_name)
    page.keyboard.type("j" * 18)
    expect(rows.nth(20)).to_be_focused()
    expect(page.locator(".pagination")).to_have_text("25 of 25", use_inner_text=True)
    page.goto(f"{url}/#view=decisions")
    expect(rows).to_have_count(2)


def test_held_key_decides_on_one_fact(url, page):
    page.goto(f"{url}/#view=complete")
    page.locator(".fact").first.focus()
    for _ in range(3):
        page.keyboard.down("a")
    page.keyboard.up("a")
    page.get_by_role("link", name="Decisions").click()
    expect(page.locator(".pagination")).to_have_text("1 of 1", use_inner_text=True)


def test_audit_decision_survives_restart_and_downloads(arguments, page):
    row = page.locator(".fact", has_text="drug 1 treats disease 7")
    with start_server(*arguments) as url:
        page.goto(f"{url}/#view=audit")
        page.get_by_label("Relation").select_option(label="treats")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator(".fact", has_text=" treats ")).to_have_count(20)
        expect(row).to_contain_text("More probable: drug 1 treats disease 1")
        row.get_by_role("button", name="Evidence").click()
        expect(row.get_by_role("figure")).to_contain_text("enzyme 1")
        row.get_by_role("button", name="Reject").click()
        expect_decision(row, "Reject")
    with start_server(*arguments) as url:
        page.goto(f"{url}/#view=decisions")
        expect_decision(row, "Reject")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
    table = pd.read_csv(download.value.path(), usecols=range(4))
    assert table.to_numpy().tolist() == [["D1", "P2", "S7", "rejected"]]


def test_failed_decision_is_shown_as_unsaved(url, page):
    page.goto(f"{url}/#view=complete")
    row = page.locator(".fact").first
    expect(row).to_be_visible()
    page.context.set_offline(True)
    row.get_by_role("button", name="Accept").click()
    expect(page.get_by_role("alert")).to_contain_text("was not saved")
    expect_decision(row, None)
    page.context.set_offline(False)
    row.get_by_role("button", name="Accept").click()
    expect_decision(row, "Accept")
    expect(page.locator("#error")).to_be_empty()


def test_token_is_taken_from_form_or_url(arguments, page, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with start_server(*arguments) as url:
        page.goto(f"{url}/#token=wrong")
        expect(page.get_by_role("heading")).to_have_text("Token required")
        assert "wrong" not in page.url
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("searchbox")).to_be_visible()
        page.evaluate("sessionStorage.clear()")
        page.goto(f"{url}/#view=decisions&token={TOKEN.replace('+', '%2B')}")
        with page.expect_download():
            page.get_by_role("button", name="Download CSV").click()


def test_embedding_model_lists_facts_and_refuses_audit(demo_runs, page, tmp_path):
    with start_server(demo_runs["RGCN"].path, "--decisions", tmp_path / "d") as url:
        page.goto(f"{url}/#view=entity&name=Uma+Ashby")
        page.get_by_role("button", name="Evidence").first.click()
        expect(page.locator(".supporting-facts li")).to_have_count(5)
        page.get_by_role("link", name="Suspect facts").click()
        expect(page.locator("main").get_by_role("alert")).to_contain_text("audit")


def test_page_fits_narrow_screen(url, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{url}/#view=complete")
    page.get_by_role("button", name="Evidence").first.click()
    expect(page.get_by_role("figure")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
