import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.report.overview import _axes
from tests.models import UNSEARCHED

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
ODD = """</script><img src=x onerror='window["ran"]=1'><b>{{7*7}}&lt;"""
# Runs after the page's own script. It reads the charts, uses them as a person would, and reads them again.
PROBE = """<script>
const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
const bars = (id) => document.querySelectorAll(`#${id} .bars .point`).length;
const chart = (id) => document.getElementById(id);
const pause = () => new Promise((resume) => setTimeout(resume, 200));
(async () => {
  while (!document.body.dataset.state) await pause();
  const found = {lanes: texts("#streams .ytick"), ranks: texts("#schedule .ytick"), bars: bars("schedule"),
    legend: texts("#schedule .legendtext"), limit: texts("#memory .annotation"), names: texts(".row .name"),
    cells: texts("#mesh .heatmap-label").length, injected: document.querySelectorAll("img").length};
  const memories = new Set();
  for (const home of [1, 0]) {
    chart("rank").value = home;
    chart("rank").onchange();
    memories.add(JSON.stringify(chart("memory").data));
    await pause();
  }
  found.switched = memories.size === 2;
  const tips = chart("streams").data.flatMap((trace, curveNumber) => trace.hovertext.map(
    (text, pointNumber) => ({text, curveNumber, pointNumber})));
  Plotly.Fx.hover("streams", [tips.find((tip) => tip.text.includes("onerror"))]);
  await pause();
  found.tip = texts("#streams .hovertext").join();
  const end = chart("streams").layout.xaxis.range[1];
  await Plotly.relayout("memory", {"xaxis.range[0]": 0, "xaxis.range[1]": end / 4});
  await pause();
  found.zoom = [chart("streams").layout.xaxis.range[1] / end, bars("schedule")];
  document.documentElement.replaceChildren(JSON.stringify({...found, ran: Boolean(window.ran)}));
})();
</script>"""


class Oddly(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(ODD, nn.Linear(512, 512))
        self.last = nn.Linear(512, 512)

    def forward(self, x):
        return self.last(getattr(self, ODD)(x)).square().mean()


def in_browser(page, folder):
    (folder / "page.html").write_text(page, encoding="utf-8")
    quiet = "gpu quic background-networking component-update sync".split()  # noqa: SIM905
    command = [
        *(BROWSER, "--headless", "--no-first-run", *(f"--disable-{part}" for part in quiet)),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"),
        *("--enable-logging=stderr", "--window-size=1280,900", "--virtual-time-budget=20000", "--dump-dom"),
        (folder / "page.html").as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=200, check=True)
    assert [line for line in done.stderr.splitlines() if ":CONSOLE" in line] == []
    return json.loads(html.unescape(re.search(r"<html[^>]*>(.*)</html>", done.stdout, re.DOTALL)[1]))


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_the_page_draws_offline_zooms_and_keeps_names_as_text(tmp_path):
    with torch.device("meta"):
        model, batch = Oddly(), (torch.empty(8, 4096, 512),)
    options = {"cluster": "2x2xH100", "mesh": mw.Mesh(pp=2, dp=2), "microbatches": 4, **UNSEARCHED}
    page = mw.plan(model, batch, **options).report().html
    found = in_browser(page.replace("</body>\n</html>", f"{PROBE}</body></html>"), tmp_path)
    assert [text.strip() for text in found["ranks"] + found["lanes"]] == [
        "pp=0",
        "pp=1",
        "compute",
        "over dp",
    ]
    assert {"forward", "backward", "bubble", "optimizer"} <= set(found["legend"])
    assert found["bars"] > 2 * 2 * 4 and found["cells"] == 2 * 4 and "limit 73.6 GiB" in found["limit"][0]
    assert found["zoom"][0] == pytest.approx(0.25) and 0 < found["zoom"][1] < found["bars"]
    assert found["switched"]
    assert ODD in found["tip"] and any(ODD in name for name in found["names"])
    assert not found["ran"] and not found["injected"]


def test_the_page_is_one_file_with_the_verdict_and_shows_in_a_notebook(plans, tmp_path):
    plan = plans("searched")
    page = plan.report(tmp_path / "plan.html")
    assert (tmp_path / "plan.html").read_text(encoding="utf-8") == page.html
    markup = re.sub(r"<script.*?</script>", "", page.html, flags=re.DOTALL)
    assert not re.search(r"\b(src|href)=", markup)
    assert "Fits" in markup and f"{plan.rate:,.0f}" in markup
    assert plan.rivals and all(rival.verdict in html.unescape(markup) for rival in plan.rivals)
    assert all(why in html.unescape(markup) for why in plan.skipped_passes.values())
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', page._repr_html_())[1]) == page.html


def test_axes_are_drawn_where_their_ranks_lie(plans):
    machines, (pp, dp, tp) = _axes(plans("pipeline"))
    assert machines == [0, 1] and (pp.machines, dp.machines, tp.machines) == (2, 1, 1)
    assert pp.grid == [[0, 1]] * 4 and dp.grid == [[0, 0], [0, 0], [1, 1], [1, 1]]


def test_a_page_that_cannot_be_written_says_so(plans, tmp_path):
    with pytest.raises(mw.MeshwrightError, match="Cannot write the report"):
        plans("one device").report(tmp_path)
    assert not list(tmp_path.parent.glob("*.partial"))
