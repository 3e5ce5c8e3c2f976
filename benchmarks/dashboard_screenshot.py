"""Take a dashboard screenshot: python benchmarks/dashboard_screenshot.py REPORT.html OUT.png"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

ARE_CHARTS_DRAWN_JS = """() => window.Plotly &&
    [...document.querySelectorAll(".chart")].every((chart) =>
    !chart.offsetParent || chart.getBoundingClientRect().top > innerHeight || chart.firstChild)"""
"""A JavaScript predicate: true once every chart in the viewport has been drawn."""


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--width", type=int, default=1400)
    parser.add_argument("--height", type=int, help="Default: the whole page.")
    parser.add_argument("--theme", choices=("light", "dark"), default="light")
    arguments = parser.parse_args()
    with launch_chromium() as browser:
        viewport = {"width": arguments.width, "height": 600}
        page = browser.new_page(viewport=viewport, color_scheme=arguments.theme)
        page.goto(arguments.report.resolve().as_uri())
        height = arguments.height or page.evaluate("document.body.scrollHeight")
        page.set_viewport_size(viewport | {"height": height})
        page.wait_for_function(ARE_CHARTS_DRAWN_JS)
        page.screenshot(path=arguments.output_path)


if __name__ == "__main__":
    main()
