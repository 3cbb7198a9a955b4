"""Uses an HTML report in headless Chromium: $CHROMIUM, or `chromium` on PATH."""

import html
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from .checks import require, run

CHROME_ON_A_MAC = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

# Runs a reader's steps, then leaves what they saw as the only content.
SCRIPT = """<script>{
const seen = { milliseconds: performance.getEntriesByName("drawn")[0].startTime };
const set = (id, value) => { $(id).value = value; $(id).dispatchEvent(new Event("input")); };
STEPS
Object.assign(seen, { images: document.images.length, background: getComputedStyle(document.body).backgroundColor });
document.documentElement.replaceChildren(element("body", "", element("pre", "", JSON.stringify(seen))));
}</script>"""


def use_page(page: str, steps: str, scratch: Path, dark: bool = False) -> Any:
    """`steps` is JavaScript that may call `set(id, value)`. Returns what it puts in the object `seen`."""
    (scratch / "report.html").write_text(page + SCRIPT.replace("STEPS", steps))
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which(CHROME_ON_A_MAC)
    require(chromium is not None, "install Chromium, or set CHROMIUM")
    dom = run(
        str(chromium),
        *["--headless", "--disable-gpu", "--no-first-run", *QUIET, *(["--no-sandbox"] if os.geteuid() == 0 else [])],
        *[f"--user-data-dir={scratch}/profile", f"--blink-settings=preferredColorScheme={int(not dark)}"],
        *["--window-size=1400,1000", "--dump-dom", (scratch / "report.html").as_uri()],
    ).stdout
    require("<pre" in dom[:200], "the page's script failed")
    return json.loads(html.unescape(re.findall("<pre.*?>(.*)</pre>", dom)[0]))
