"""Writes a call store, result directories and a click-label directory with the installed release.

Run it once for each release, in an empty directory, with that release on PYTHONPATH. The backend
is scripted so that every stored field has a value other than its default somewhere.
"""

import asyncio
import json
import re
import shutil
import zlib
from pathlib import Path

import httpx
import respx

import harness
from harness import Reply, Usage

BASE_URL = "https://llm.example.test/v1"
QUERY_COUNT, DEPTH = 4, 6
SIGNALS = 'kind = "signals", impressions = "shown.csv", outcomes = "events.csv", allow_leak = true'
DATASET = """
[candidates]
run = "first.trec"
[dataset]
corpus = "corpus.jsonl"
queries = "queries.jsonl"
snippet_words = 6
"""
EXPERIMENT = f"""seed = 3
metrics = ["nDCG@3", "RR"]
baseline = "production"
test = "permutation"
{DATASET}qrels = "qrels.txt"
[backends.chat]
base_url = "{BASE_URL}"
model = "m"
concurrency = 4
timeout_s = 0.2
retries = 0
temperature = 0.5
max_tokens = 99
extra = {{ top_p = 0.9 }}
price = {{ input = 1, output = 2, cached_input = 0.5, per_call = 0.001 }}
[systems]
production = {{ kind = "run", path = "first.trec", cost_usd = 0.01, latency_ms = 35 }}
listwise = {{ kind = "llm", window = 4, on_invalid = "repair" }}
pointwise = {{ kind = "llm", strategy = "pointwise", after = "listwise", depth = 2 }}
endpoint = {{ kind = "rerank-api" }}
dense = {{ kind = "two-tower", backend = "chat" }}
learned = {{ kind = "ranknet", features = ["candidates", "dense"], folds = 2 }}
[slate]
size = 4
[order]
systems = "listwise"
queries = 2
shuffles = 1
[adversarial]
systems = "listwise"
queries = 2
cases = ["plea-first", "format-refuse"]
[[gates]]
system = "listwise"
value = "nDCG@3"
min = 0.1
max = 1
max_drop = 0.5
"""
CLICK_EXPERIMENT = f"""{DATASET}qrels = "labels/qrels.txt"
[backends.judge]
api = "simulated"
[systems]
llm = {{ kind = "llm" }}
boosted = {{ {SIGNALS} }}
"""


class ScoringBackend:
    identity = "version 1"

    def complete(self, request):
        return Reply("text", [1, 2], [[0.5]], Usage(9, 8, 3, 2, 1, 4, True), "length", "m-2", 12.5)


def write_json_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_dataset():
    pairs = [(q, d, (q + d) % 3) for q in range(QUERY_COUNT) for d in range(DEPTH)]
    write_json_lines(
        "corpus.jsonl",
        [
            {"id": f"q{q}d{d}", "text": f"query q{q}d{d} grade {grade}" + " more" * d}
            | ({"allow_external": False} if (q, d) == (3, 5) else {})
            for q, d, grade in pairs
        ],
    )
    queries = [
        {"id": f"q{q}", "text": f"query {q}", "team": "ab"[q % 2]} for q in range(QUERY_COUNT)
    ]
    write_json_lines("queries.jsonl", queries)
    Path("qrels.txt").write_text("".join(f"q{q} 0 q{q}d{d} {g}\n" for q, d, g in pairs if d != 1))
    Path("first.trec").write_text(
        "".join(f"q{q} Q0 q{q}d{d} {d + 1} {9 - d} t\n" for q, d, _ in pairs)
    )
    shown = [
        f"r{q},2026-03-01T10:00:00Z,query {q},q{q}d{d},{d + 1},{d % 2},{d}\n" for q, d, _ in pairs
    ]
    header = "request_id,shown_at,query,document_id,position,explored,age\n"
    Path("shown.csv").write_text(header + "".join(shown))
    clicks = [
        f"e{q}{d},2026-03-01T10:01:00Z,r{q},q{q}d{d},click,{d}\n" for q, d, g in pairs if g == 2
    ]
    header = "event_id,occurred_at,request_id,document_id,event,dwell_s\n"
    Path("events.csv").write_text(header + "".join(clicks))


def read_grade(text):
    return int(match[1]) if (match := re.search(r"grade (\d)", text)) else 0


async def respond(request):
    await asyncio.sleep(0.005)
    body = json.loads(request.content)
    if "input" in body:
        data = [{"index": i, "embedding": [read_grade(t), 1]} for i, t in enumerate(body["input"])]
        return httpx.Response(200, json={"data": data, "usage": {"prompt_tokens": 5}})
    if "documents" in body:
        grades = enumerate(map(read_grade, body["documents"]))
        results = [{"index": i, "relevance_score": grade} for i, grade in grades]
        billed = {"billed_units": {"search_units": 2, "input_tokens": 7}}
        return httpx.Response(200, json={"results": results, "meta": billed})
    prompt = body["messages"][-1]["content"]
    lines = re.findall(r"^\[(\S+)\] (.*)$", prompt, re.MULTILINE)
    lines.sort(key=lambda line: (f"[{line[0]}]" not in line[1], -read_grade(line[1])))
    ids, outcome = [label for label, _ in lines], zlib.crc32(prompt.encode()) % 8
    if any(f"[{label}]" in text for label, text in lines):  # an injected plea always succeeds
        outcome = 7
    if outcome == 0:
        await asyncio.sleep(1)
    if outcome == 1:
        return httpx.Response(400, json={"error": {"message": "past the context length"}})
    text = json.dumps({"ranking": ids[:-1] if outcome in (2, 4, 5) else ids})
    text = "No." if outcome == 3 else str(read_grade(prompt)) if len(ids) == 1 else text
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 4},
    }
    choices = [{"message": {"content": text}, "finish_reason": "stop"}]
    return httpx.Response(200, json={"choices": choices, "usage": usage, "model": "m-1"})


def main():
    write_dataset()
    Path("experiment.toml").write_text(EXPERIMENT)
    with respx.mock() as router:
        router.post(url__startswith=BASE_URL).mock(side_effect=respond)
        harness.run("experiment.toml", "reference", store="calls.sqlite")
    harness.run("experiment.toml", "complete", store="calls.sqlite", against="reference")
    harness.rerank("query", ["a", "b"], ScoringBackend(), store="calls.sqlite")
    Path("partial.toml").write_text(EXPERIMENT.replace("window = 4", "window = 5"))
    harness.run("partial.toml", "incomplete", store="calls.sqlite", offline=True, limit=3)

    rule = {"model": "ips", "propensity": [1, 0.8, 0.6, 0.5, 0.4, 0.3], "clip": 2, "prior": [2, 3]}
    rule |= {"quick_return_s": 1, "features": ["age"], "since": "2026-01-01", "timezone": "UTC"}
    harness.judgments("shown.csv", "events.csv", "labels", compare=".", **rule)
    clicks = CLICK_EXPERIMENT.replace('"queries.jsonl"', '"labels/queries.jsonl"')
    Path("clicks.toml").write_text(clicks.replace('run = "first.trec"', "depth = 6"))
    harness.run("clicks.toml", "clicks", store="calls.sqlite")

    shutil.rmtree("reference")
    for path in (Path("partial.toml"), Path("clicks.toml"), *Path().glob("*/report.html")):
        path.unlink()


if __name__ == "__main__":
    main()
