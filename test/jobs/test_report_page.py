"""The report's page, as a real browser lays it out."""

import struct
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from pages.browser import chromium
from pages.jobs import stored, trained

from trainlaunch.record.format import Starvation
from trainlaunch.report.overview import Overview
from trainlaunch.report.page import as_page

pytestmark = pytest.mark.needs_programs("chromium")

JOBS = {
    "1-rank": {"hosts": 1, "slow": None, "restarts": 0},
    "2-ranks-5-seconds": {"seconds": 5},
    "1000-ranks-5-days": {"hosts": 125, "each": 8, "seconds": 432_000, "restarts": 30, "slow": 617},
    "16-gpus": {"each": 8, "has_gpus": True},
}
# For each chart: the size of each shape or bar, and the labels that are cut or lie on another.
MEASURE = """
Object.fromEntries([...document.querySelectorAll("figure")].map(figure => {
  const box = node => node.getBoundingClientRect(), frame = box(figure);
  const labels = [...figure.querySelectorAll("h2, span, li, p")].filter(node => box(node).width);
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0.5
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.5;
  const cut = node => node.scrollWidth > node.clientWidth + 1
    || box(node).left < frame.left || box(node).right > frame.right
    || box(node).top < frame.top || box(node).bottom > frame.bottom;
  return [figure.id, {
    shapes: [...figure.querySelectorAll(".field path, .meter i")]
      .map(node => [box(node).width, box(node).height]),
    labels: labels.length,
    cut: labels.filter(cut).map(node => node.textContent),
    overlapping: labels.filter(a => labels.some(b => a != b && overlap(box(a), box(b))))
      .map(node => node.textContent),
  }];
}))
"""
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"


@pytest.fixture(scope="module")
def tab():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(tmp_path):
    def write(records):
        (tmp_path / "page.html").write_text(
            as_page(Overview(records, [], time.time())), encoding="utf-8"
        )
        return tmp_path / "page.html"

    return write


@pytest.mark.parametrize("job", JOBS)
def test_the_charts_can_be_read_at_any_width(tab, page, job):
    path = page(trained(**JOBS[job]))
    for width in (360, 900, 1400):
        tab.open(path, width)
        assert tab.requests == [path.as_uri()]
        assert tab.evaluate(OVERFLOW) == 0
        charts = tab.evaluate(MEASURE)
        assert ("lateness" in charts) == (job != "1-rank")
        assert ("gpu-memory" in charts) == (job == "16-gpus")
        assert charts.keys() >= {"categories", "steps", "memory"}
        for name, chart in charts.items():
            assert any(wide > 40 and high > 10 for wide, high in chart["shapes"]), (name, width)
            assert chart["labels"] > 5
            assert (chart["cut"], chart["overlapping"]) == ([], []), (name, width)


def test_the_straggler_is_drawn_at_its_rank_and_named_on_the_first_screen(tab, page):
    tab.open(page(trained(125, 8, slow=617)), 1100)
    field, column, finding = (
        tab.evaluate(f"document.querySelector('{selector}').getBoundingClientRect().toJSON()")
        for selector in ("#lateness .field", ".column.named", ".finding")
    )
    assert (column["x"] - field["x"]) / field["width"] == pytest.approx(0.617, abs=0.01)
    assert column["width"] > 2
    assert column["height"] > 0.7 * field["height"]
    assert finding["bottom"] < 300


@pytest.mark.parametrize(("scheme", "ground"), [("light", 255), ("dark", 18)])
def test_words_stand_out_from_the_ground(tab, page, scheme, ground):
    def luminance(*channels):
        weighted = zip((0.2126, 0.7152, 0.0722), channels, strict=True)
        return 0.05 + sum(share * ((c / 255 + 0.055) / 1.055) ** 2.4 for share, c in weighted)

    tab.open(page(trained()), 1100, scheme)
    colours = tab.evaluate("""[...document.querySelectorAll("h1 *, p, figure :is(span, small, li)")]
        .map(node => getComputedStyle(node).color.match(/\\d+/g).map(Number))""")
    ratios = {luminance(*colour) / luminance(ground, ground, ground) for colour in colours}
    assert min(max(ratio, 1 / ratio) for ratio in ratios) >= 4.5


def test_hostile_and_endless_text_is_only_shown(tab, page):
    text = '"></svg></style><script>ran = 1</script><img src=a.png onerror="ran = 1">' + "w" * 300
    leader, *others = trained(6, 2, name=text + "{}", starvation=Starvation(0.4, text))
    whole_host = replace(leader.training.stragglers[0], place=text, ranks=(0, 1))
    training = replace(leader.training, stragglers=(whole_host,))
    path = page([replace(leader, job=text, training=training), *others])
    # The escaping must hold without the policy too.
    path.write_text(path.read_text().replace("Content-Security-Policy", "nothing"))
    tab.open(path, 360)
    assert tab.evaluate("typeof ran") == "undefined"
    assert tab.evaluate("document.querySelectorAll('script, img').length") == 0
    assert tab.requests == [path.as_uri()]
    assert tab.evaluate(OVERFLOW) == 0
    for selector in (".finding", "#lateness", "#memory"):
        assert text in tab.evaluate(f"document.querySelector('{selector}').textContent")


def test_the_readmes_picture(tmp_path):
    script = Path(__file__).parents[2] / "scripts/report-picture"
    picture = tmp_path / "report.png"
    subprocess.run(
        [sys.executable, script, stored(tmp_path / "job", trained()), picture], check=True
    )
    width, height = struct.unpack(">II", picture.read_bytes()[16:24])
    assert 600 < height < width
    assert picture.stat().st_size < 200_000
