"""The page, the Markdown and the trace."""

import io
import json
import os
import random
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from html.parser import HTMLParser
from itertools import pairwise

import pytest
from harness import ROOT
from markdown_it import MarkdownIt
from properties.flight_dumps import dumps_of, save
from properties.model import Call, message
from properties.programs import flat
from report_jobs import HOSTILE, stuck_job, with_text_everywhere
from rich.console import Console
from typer.testing import CliRunner

import wedgewatch
from wedgewatch.analyzers.analyze import analyze
from wedgewatch.cli import report
from wedgewatch.cli.main import build
from wedgewatch.cli.reports import markdown, page, trace
from wedgewatch.collectors.intake import take_in
from wedgewatch.evidence.history import Op, Recording, Wait
from wedgewatch.evidence.process import Evidence, Process, Status
from wedgewatch.evidence.stacks import Frame, Stack


def rendered(writer, evidence):
    return writer.render(evidence, analyze(evidence))


def triage(*arguments):
    return CliRunner().invoke(build(["triage"]), ["triage", *map(str, arguments)])


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.classes = Counter(), set(), Counter()
        self.section, self.texts = "", defaultdict(str)
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        named = dict(attributes)
        self.tags[tag] += 1
        self.attributes.update(named)
        self.classes.update((named.get("class") or "").split())
        if tag in ("header", "section"):
            self.section = named["id"]

    def handle_data(self, data):
        self.texts[self.section] = re.sub(r"\s+", " ", f"{self.texts[self.section]} {data}")


@pytest.mark.parametrize("ranks", [4, 128])
def test_the_page_has_every_part_and_stays_small(tmp_path, ranks):
    parsed = Parsed(rendered(page, stuck_job(tmp_path, ranks)))
    assert "Look at rank 1 data.py:88" in parsed.texts["verdict"]
    assert "data loader" in parsed.texts["verdict"]
    assert "never entered" in parsed.texts["timeline"]
    assert parsed.texts["stacks"].index("next_batch") < parsed.texts["stacks"].index("synchronize")
    assert f"{ranks - 1} spinning, 1 idle" in parsed.texts["gpus"]
    assert 2 <= parsed.classes["node"] <= 12
    assert parsed.classes["edge"] >= parsed.classes["node"] - 1
    assert parsed.classes["stack"] == 2
    assert not parsed.attributes & {"src", "href"}
    assert not parsed.tags["script"]


def test_the_timelines_line_up_where_the_ranks_differ(tmp_path):
    programs = {rank: [Call("0"), Call("0", size=265 if rank == 2 else 2048), Call("0")] for rank in range(4)}
    evidence = take_in(
        [save(tmp_path, dumps_of(flat(programs, device_stops={0: 1}).run()), as_json=True)]
    ).evidence
    anchors = re.findall(r'<td class="anchor">\s*<div[^>]*title="([^"]*)"', rendered(page, evidence))
    assert [" ".join(anchor.split()[:5]) for anchor in anchors] == [
        "all_reduce #2 world 1,060 B",
        "all_reduce #2 world 8 KiB",
    ]
    assert "| rank 2 | `all_reduce` | 1,060 |" in rendered(markdown, evidence)


def test_a_cycle_is_drawn_with_an_arrow_from_each_rank(tmp_path):
    programs = {rank: [message("0", "send", (rank + 1) % 3)] for rank in range(3)}
    parsed = Parsed(
        rendered(page, take_in([save(tmp_path, dumps_of(flat(programs).run()), as_json=True)]).evidence)
    )
    assert (parsed.classes["node"], parsed.classes["edge"]) == (3, 3)


def test_text_from_a_job_stays_text_in_the_page(tmp_path):
    html = rendered(page, with_text_everywhere(stuck_job(tmp_path), HOSTILE))
    parsed = Parsed(html)
    assert not (parsed.tags["script"] or parsed.tags["img"] or "onerror" in parsed.attributes)
    assert "\x1b" not in html
    for part in ("verdict", "timeline", "stacks", "gpus", "evidence", "processes"):
        assert "<script>alert(1)</script>" in parsed.texts[part]


def test_text_from_a_job_stays_text_in_the_markdown(tmp_path):
    evidence, pick = stuck_job(tmp_path), random.Random(0)
    pieces = [*"`*_[]()<>|\\#@&!~$:.-+1 \n", "``", "<b>", "&lt;", "http://a.b", "word", "  "]
    texts = [HOSTILE, *("".join(pick.choices(pieces, k=pick.randrange(1, 12))) for _ in range(60))]
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for text in texts:
        for process in evidence.processes:
            process.id = str(process.rank)
        blocks = parser.parse(rendered(markdown, with_text_everywhere(evidence, text)))
        inline = [token for block in blocks for token in block.children or ()]
        assert {token.type for token in inline} <= {"text", "code_inline"}, text
        assert not any(re.search("[@#<|]|://|www", t.content) for t in inline if t.type == "text"), text
        assert [block.type for block in blocks].count("html_block") == 3, text
        lists = [block for block in blocks if block.type.endswith("list_open")]
        assert all((each.type, each.level) == ("bullet_list_open", 0) for each in lists), text
        assert {block.tag for block in blocks if block.type == "heading_open"} == {"h2", "h3"}, text


def test_the_markdown_of_128_ranks_fits_a_bug_report(tmp_path):
    text = rendered(markdown, stuck_job(tmp_path, 128))
    assert "## Straggler (queue, likely)" in text
    assert "| rank 1 | culprit |" in text
    assert "next_batch at data.py:88" in text
    assert len(text) < 8000


def test_the_markdown_has_what_a_maintainer_asks_for_and_none_of_the_users_text(tmp_path):
    evidence = stuck_job(tmp_path)
    evidence.findings = ["Rank 1 raised ValueError: HUSH"]
    for process, gpu in zip(evidence.processes, evidence.gpus, strict=True):
        process.versions = {"torch": "2.13.0", "nccl": "2.27.1" if process.rank == 1 else "2.28.9"}
        process.variables, process.position = {"NCCL_ALGO": "Ring"}, {"tp": process.rank % 2}
        process.status = Status("sleeping", command="serve.py --system-prompt 'HUSH now' --tp 2")
        gpu.name, gpu.driver = "NVIDIA H100", "580.65"
    text = rendered(markdown, evidence)
    wanted = "torch 2.13.0\n", "nccl 2.27.1 (rank 1)", "4 ranks on 1 host, TP=2", "NCCL_ALGO=Ring", "--tp 2"
    assert all(each in text for each in (*wanted, "4 x NVIDIA H100, driver 580.65", "ValueError"))
    assert "HUSH" not in text and "HUSH" in evidence.findings[0]


@pytest.mark.parametrize("writer", [page, markdown])
def test_a_culprits_other_threads_are_shown_though_they_are_all_a_librarys(writer, tmp_path):
    evidence = stuck_job(tmp_path)
    for process in evidence.processes:
        frame = Frame(f"fetch_on_{process.rank}", "/env/site-packages/engine/cache.py", 7)
        process.dumps[0].stacks += [Stack([frame], "loader"), Stack([Frame("beat", "x.py", 1)], "wedgewatch")]
        unnamed = Frame("_keep_beating", "/env/site-packages/wedgewatch/watchdog/in_process.py", 9)
        process.dumps[0].stacks.append(Stack([Frame("loads", "/usr/lib/python3.11/json.py", 3), unnamed]))
    text = rendered(writer, evidence)
    assert "fetch_on_1" in text and "fetch_on_0" not in text
    assert "x.py" not in text and "_keep_beating" not in text


def test_markdown_keeps_a_list_of_values_in_one_piece(tmp_path):
    evidence = stuck_job(tmp_path)
    verdict = analyze(evidence)
    verdict.evidence = ["Snapshot flags: rank 2: [7 7 6]; rank 3: [7]."]
    assert "rank 2: `[7 7 6]`; rank 3: `[7]`." in markdown.render(evidence, verdict)


@pytest.mark.parametrize("severity", ["warning", "critical"])
def test_a_warning_is_told_in_words_and_not_by_colour_alone(severity, tmp_path):
    evidence = stuck_job(tmp_path)
    verdict = analyze(evidence)
    verdict.severity = severity
    for text in (next(report.render(verdict)).plain, markdown.render(evidence, verdict)):
        assert ("this is a warning" in text) == (severity == "warning")


@pytest.mark.parametrize("width", [80, 200])
@pytest.mark.parametrize("name", ["case-cache-drift", "sglang-skipped-send", "vllm-stopped-worker"])
def test_a_narrow_terminal_breaks_no_path_in_pieces(name, width):
    verdict = wedgewatch.triage(ROOT / "specimens" / name)
    console = Console(width=width, file=io.StringIO())
    for part in list(report.render(verdict, verbose=True))[1:-1]:
        console.print(part)
    text = console.file.getvalue()
    assert max(map(len, text.splitlines())) <= width
    assert {word for line in verdict.processes for word in line.place.split()} <= set(text.split())
    assert width == 80 or text.split()[:3] == ["who", "role", "state"]


@pytest.mark.parametrize("writer", [page, markdown, trace])
def test_no_report_shows_a_secret(tmp_path, writer):
    text = rendered(writer, with_text_everywhere(stuck_job(tmp_path), "serve --api-key hunter2secret"))
    assert "api-key" in text
    assert "hunter2" not in text


def test_the_trace_puts_hosts_on_one_clock_and_overlapping_ops_on_tracks_of_their_own():
    def process(rank, clock):
        ops = [
            Op("send", "send", peer=1 - rank, posted=clock + 1, ended=clock + 3, number=1),
            Op("recv", "recv", peer=1 - rank, posted=clock + 2, ended=clock + 4, number=2),
            Op(HOSTILE, "waiting", posted=clock + 5, state="open", number=3),
        ]
        recording = Recording(
            seen_at=clock + 9, wall_offset=-clock, ops=ops, waits=[Wait(ops[-1], clock + 5)]
        )
        return Process(f"p{rank}", rank, recording=recording)

    events = json.loads(rendered(trace, Evidence([process(0, 100), process(1, 7000)])))["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and "state" in event["args"]]
    assert [(event["ts"], event["dur"]) for event in slices] == [(0, 2e6), (1e6, 2e6), (4e6, 4e6)] * 2
    assert slices[2]["name"].startswith('"><script>')
    for track in {event["tid"] for event in slices}:
        own = [event for event in slices if event["tid"] == track]
        assert all(one["ts"] + one["dur"] <= other["ts"] for one, other in pairwise(own))


@pytest.mark.parametrize("folder", ["engines/vllm-pp2/wedged", "engines/sglang-pp2/idle", "kernel-log"])
def test_evidence_without_histories_gets_reports_too(shared_data, folder):
    evidence = take_in([shared_data / folder]).evidence
    verdict = analyze(evidence)
    assert verdict.verdict in Parsed(page.render(evidence, verdict)).texts["verdict"]
    assert f"## {verdict.verdict.capitalize()}" in markdown.render(evidence, verdict)
    assert json.loads(trace.render(evidence, verdict))["traceEvents"][2]["name"] == verdict.summary


def test_reports_saved_beside_the_dumps_are_not_taken_for_evidence(tmp_path):
    stuck_job(tmp_path)
    (tmp_path / "kernel").write_text("NVRM: Xid (PCI:0000:9b:00): 79, pid=1, GPU has fallen off the bus.\n")
    options = [part for kind in ("html", "markdown", "trace") for part in (f"--{kind}", tmp_path / kind)]
    first, second = (triage(tmp_path, "--json", *options) for _ in range(2))
    assert (first.exit_code, second.exit_code) == (1, 1)
    first, second = json.loads(first.stdout), json.loads(second.stdout)
    assert len(second.pop("files_unrecognised")) == 3
    assert first == second | {"files_unrecognised": []}
    assert "fallen off the bus" in (tmp_path / "html").read_text()


@pytest.mark.parametrize(("target", "cause"), [("trace_0", "files that were read"), ("no/a.html", "No such")])
def test_a_report_that_must_not_or_cannot_be_written_is_an_error(tmp_path, target, cause):
    stuck_job(tmp_path)
    before = (tmp_path / "trace_0").read_bytes()
    result = triage(tmp_path, "--html", tmp_path / target)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert (tmp_path / "trace_0").read_bytes() == before


# The page allows no script, so another one holds it in a frame and measures it.
MEASURE = """<body><script>
addEventListener("load", () => {
  const found = [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const spills = node => [...node.querySelectorAll("text")].some(
      text => text.getBBox().x + text.getBBox().width > node.querySelector("rect").getBBox().width);
    return {
      heading: page.querySelector("h1").innerText,
      graph_ends: page.querySelector("#graph svg").getBoundingClientRect().bottom,
      too_wide: page.documentElement.scrollWidth > frame.contentWindow.innerWidth,
      spills: all(".node").some(spills),
      plots: all("polyline").filter(line => line.getBBox().width > 0).length,
      styled: frame.contentWindow.getComputedStyle(page.querySelector("header")).borderTopWidth,
      active: all("script, img, a, [onerror]").length,
      fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    };
  });
  document.body.textContent = JSON.stringify(found);
});
</script>"""


def test_the_page_is_laid_out_well_in_chromium(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("chromium is not on the PATH")
    jobs = [
        stuck_job(tmp_path / "small"),
        stuck_job(tmp_path / "large", 128),
        stuck_job(tmp_path / "hostile"),
    ]
    with_text_everywhere(jobs[2], HOSTILE)
    for number, evidence in enumerate(jobs):
        (tmp_path / f"{number}.html").write_text(rendered(page, evidence), encoding="utf-8")
    frames = "".join(
        f'<iframe src="{number}.html" width="1280" height="900"></iframe>' for number in range(3)
    )
    (tmp_path / "measure.html").write_text(MEASURE + frames)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom" + " no-sandbox" * (
        os.geteuid() == 0
    )
    command = [chromium, *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "measure.html").as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    small, large, hostile = json.loads(re.search(r"<body>(\[.*\])</body>", output)[1])
    for seen in (small, large, hostile):
        assert (seen["too_wide"], seen["spills"], seen["active"], seen["fetched"]) == (False, False, 0, 0)
        assert seen["styled"] == "5px"
    assert small["heading"] == large["heading"] == "Look at rank 1 data.py:88"
    assert (small["plots"], large["plots"]) == (3 * 4, 3 * 8)
    assert max(small["graph_ends"], large["graph_ends"]) < 900  # on the first screen


def test_the_markdown_shows_a_thread_once_and_keeps_a_calls_brackets_together():
    evidence = take_in([ROOT / "specimens/case-blocked-clean-up"]).evidence
    text = markdown.render(evidence, analyze(evidence))
    assert "(in `backward()`)" in text and text.count("<module> at program.py:11") == 1
