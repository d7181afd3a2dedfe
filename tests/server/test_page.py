"""The dashboard in Chromium, on a made-up engine: the sizes and states that a real server here cannot reach."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.engine import LARGE, Engine
from tests.server.harness import Running, chromium, make_app, open_page
from ultraep_server.schemas import PlacementAdvice


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.mark.parametrize("width", [1400, 380])
def test_a_large_model_fits_the_screen(browser, width):
    engine = Engine(**LARGE, domains=8)
    engine.step(2)
    with Running(make_app(engine)[0]) as server, open_page(browser, server.url, width) as page:
        expect(page.locator("#heat-after image")).to_be_visible()
        expect(page.locator("#layer option")).to_have_count(61)
        expect(page.locator("#imbalance-note")).to_contain_text("between domains")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_observing_shows_what_balancing_would_save(browser):
    engine = Engine(mode="observe")
    engine.step(2)
    with Running(make_app(engine)[0]) as server, open_page(browser, server.url) as page:
        expect(page.locator("#verdict-title")).to_contain_text("Balancing would save")
        expect(page.locator("#saved-label")).to_contain_text("modelled")


def test_a_balancer_that_is_off_says_how_to_turn_it_on(browser):
    with Running(make_app(Engine.off())[0]) as server, open_page(browser, server.url) as page:
        expect(page.locator("#off")).to_contain_text("--moe-balancer ultraep")
        expect(page.locator("#off")).to_be_visible()


def test_the_keyboard_changes_the_theme_and_the_layer(browser):
    engine = Engine()
    engine.step()
    with Running(make_app(engine)[0]) as server, open_page(browser, server.url) as page:
        light = page.evaluate("getComputedStyle(document.body).color")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("body")).not_to_have_css("color", light)
        page.locator("#layer").press("End")
        expect(page.locator("#layer-title")).to_contain_text("5")
        page.locator("#previous-layer").press("Enter")
        expect(page.locator("#layer-title")).to_contain_text("3")


def test_a_placement_that_pays_is_offered(browser):
    engine = Engine()
    engine.step(8)
    app, _ = make_app(
        engine,
        advise=lambda loads, report: PlacementAdvice(
            batches=len(loads),
            modelled_imbalance_present=1.4,
            modelled_imbalance_proposed=1.05,
            pays=True,
            placement={"home": [[len(loads)]]},
        ),
    )
    with Running(app) as server, open_page(browser, server.url) as page:
        expect(page.locator("#placement-text")).to_contain_text("from 1.400 to 1.050 (modelled)")
        with page.expect_download() as download:
            page.click("#placement-download")
        assert json.loads(download.value.path().read_text()) == {"home": [[8]]}
