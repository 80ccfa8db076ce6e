"""Helpers that run an experiment and read the HTML source of its report."""

import json
import re
from html import unescape
from pathlib import Path

from helpers import run_toml

BM25 = '[systems.bm25]\nkind = "bm25"\n'
PROBES = '[order]\n[adversarial]\ncases = ["plea-first", "stuffing-query"]\n'


def format_simulated_system(name, options="", price="price = { input = 1, output = 2 }"):
    return (
        f'[backends.{name}]\napi = "simulated"\noptions = {{ {options} }}\n{price}\n'
        f'[systems.{name}]\nkind = "llm"\nbackend = "{name}"\n'
    )


def run_and_read_page(toml, *options, out="out"):
    command_result, summary = run_toml(toml, *options, out=out)
    assert summary, command_result.err
    return Path(out, "report.html").read_text(encoding="utf-8")


def extract_text(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def get_section(html, name):
    match = re.search(f'<section id="{name}">.*?</section>', html, re.S)
    return match[0] if match else ""


def get_rows(html, name):
    return [extract_text(row) for row in re.findall(r"<tr>.*?</tr>", get_section(html, name), re.S)]


def parse_query_data(html):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', html, re.S)[1])
