"""Headless Chromium and Firefox behind one small interface. Chromium is light, and Firefox dark."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from testbed.lab import until

CHROMIUM_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-quic", "--disable-breakpad", "--no-pings"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "app.normandy.enabled": False,
    "layout.css.prefers-color-scheme.content-override": 0,
}
# The page's policy blocks whatever comes from elsewhere, so that would be among these too.
NOTE_FAULTS = """() => {
    window.faults = [];
    const note = (event) => faults.push(`${event.message ?? event.reason ?? event.blockedURI}`);
    for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
        addEventListener(kind, note);
}"""


def launch(name):
    """Each driver is named by its path, or Selenium would download one."""
    if name == "chromium":
        options, kind = webdriver.ChromeOptions(), webdriver.Chrome
        service = webdriver.ChromeService(shutil.which("chromedriver"))
        for flag in CHROMIUM_FLAGS:
            options.add_argument(flag)
    else:
        options, kind = webdriver.FirefoxOptions(), webdriver.Firefox
        service = webdriver.FirefoxService(shutil.which("geckodriver"))
        options.add_argument("-headless")
        for preference in FIREFOX_PREFERENCES.items():
            options.set_preference(*preference)
    options.binary_location = shutil.which("chromium" if name == "chromium" else "firefox-esr")
    options.enable_bidi = True
    driver = kind(options, service)
    driver.script.add_preload_script(NOTE_FAULTS)
    return driver


class Page:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, url, width=1280):
        self.driver.get(url)
        self.resize(width)

    def resize(self, width, height=900):
        viewport = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle, viewport=viewport
        )
        # Frames are drawn after the page has handled the change.
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def each(self, selector, expression):
        """The value of `expression` for each element, `one`, that is on show."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((one) => one.checkVisibility())"
        return self.run(f"return {shown}.map((one) => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "(one.innerText ?? one.textContent).replace(/\\s+/g, ' ').trim()")

    def expect(self, selector, wanted):
        """Wait for a count of elements, a list of their texts, or a part of one's text."""

        def holds():
            texts = self.texts(selector)
            if isinstance(wanted, str):
                return any(wanted in text for text in texts)
            return wanted == (len(texts) if isinstance(wanted, int) else texts)

        with suppress(TimeoutError):
            return until(holds, 60, pause=0.2)
        raise AssertionError(f"{selector} shows {self.texts(selector)}, and not {wanted!r}")

    def find(self, selector):
        element = until(lambda: self.run("return document.querySelector(arguments[0])", selector))
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        return element

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def point(self, selector, x=0, kind="mouse"):
        """`x` is from the element's middle. A finger taps."""
        actions = ActionBuilder(self.driver, mouse=PointerInput(kind, kind))
        actions.pointer_action.move_to(self.find(selector), x)
        if kind == "touch":
            actions.pointer_action.pointer_down().pointer_up()
        actions.perform()

    def scrolls_sideways(self):
        return any(self.each("html, #nodes", "one.scrollWidth > one.clientWidth"))

    def check(self, situation):
        """Nothing is cut off or unprintable at either width. SHOTS names a folder for pictures of both."""
        for width in (390, 1280):
            self.resize(width)
            assert not self.scrolls_sideways()
            [text] = self.texts("body")
            assert not [word for word in ("NaN", "undefined", "null", "[object") if word in text]
            if folder := os.environ.get("SHOTS"):
                self.resize(width, self.run("return document.body.offsetHeight"))
                self.driver.save_screenshot(Path(folder) / f"{situation}-{self.driver.name}-{width}.png")
