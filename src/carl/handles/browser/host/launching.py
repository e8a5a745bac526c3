"""Starting a Chromium that can reach nothing but the page's proxy."""

import os
import shutil
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from playwright.async_api import Error, async_playwright

from carl.handles.browser.computer import HEIGHT, WIDTH
from carl.handles.browser.host.tab import Tab
from carl_core.errors import CarlError

# This replaces Playwright's own list, so the first rows repeat what matters of that.
_FEATURES_OFF = (
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,PaintHolding,"
    "HttpsFirstBalancedModeAutoEnable,LensOverlay,MediaRouter,OptimizationHints,AimEnabled,"
    "AvoidCorsURLLoaderRestartOnRedirect,NetworkTimeServiceQuerying,PreconnectToSearch,"
    "AutofillServerCommunication,Translate,Prerender2,Reporting,NetworkErrorLogging,DnsOverHttps"
)
FLAGS = (
    # The page's context has its own proxy. All else, such as updates, has one that can't be found.
    "--proxy-server=socks5://nowhere.invalid:1",
    "--proxy-bypass-list=<-loopback>",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # UDP would go around the proxy.
    "--disable-quic",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-smooth-scrolling",
    "--disable-sync",
    "--no-pings",
    f"--disable-features={_FEATURES_OFF}",
)


async def start(tab: Tab, job: dict[str, Any], stack: AsyncExitStack) -> None:
    driver = await stack.enter_async_context(async_playwright())
    options = {"executable_path": job["program"], "args": FLAGS, "env": _environment(job["folder"])}
    try:
        browser = await _launched(driver.chromium, options, tab)
    except Error as error:
        raise CarlError(
            "carl.browser.not_started",
            f"{job['program']} didn't start: {error.message.splitlines()[0]}",
            "Try it with --headless in a terminal, or set CARL_BROWSER to another Chromium.",
        ) from error
    stack.push_async_callback(browser.close)
    context = await browser.new_context(
        proxy={"server": await tab.network.listen(), "bypass": "<-loopback>"},
        viewport={"width": WIDTH, "height": HEIGHT},
        accept_downloads=False,
    )
    await tab.attach(browser, context)


async def _launched(chromium: Any, options: dict[str, Any], tab: Tab) -> Any:
    why = "as root"
    if os.geteuid():
        try:
            return await chromium.launch(chromium_sandbox=True, **options)
        except Error as error:
            if "sandbox" not in error.message.lower().replace("chromium_sandbox", ""):
                raise
            why = "on this machine"
    browser = await chromium.launch(chromium_sandbox=False, **options)
    tab.warnings.append(
        CarlError(
            "carl.browser.no_sandbox",
            f"Chromium's own sandbox can't start {why}, so a hostile page is less contained.",
            "Run CARL as an ordinary user, with user namespaces allowed.",
        )
    )
    return browser


def _environment(folder: str) -> dict[str, str]:
    # Chromium hands a mailto: link to these, which would start a program of the user's.
    blanks = Path(folder, "bin")
    blanks.mkdir()
    for name in ("xdg-open", "xdg-email"):
        (blanks / name).symlink_to(shutil.which("false") or "/bin/false")
    kept = {
        name: os.environ[name] for name in ("LANG", "TZ", "LD_LIBRARY_PATH") if name in os.environ
    }
    path = f"{blanks}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return kept | {"PATH": path, "HOME": folder, "TMPDIR": folder}
