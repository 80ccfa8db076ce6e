"""The commands and their options."""

from argparse import ArgumentParser, ArgumentTypeError, _SubParsersAction
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.cli import commands
from harness.core import __version__

type AddArgument = Callable[..., object]
_UNLISTED_COMMANDS = "judgments", "explore"  # only `_EPILOG` names them
_EPILOG = (
    "The manual describes two specialized commands, judgments and explore. "
    "Exit status: 0 done, 1 a gate failed, 2 bad input or credentials, "
    "3 incomplete but resumable, 4 unexpected error, 130 interrupted"
)
_VERBOSE_HELP = "print every table, legend and note"


def build_parser() -> ArgumentParser:
    description = "Should this LLM reranker ship, instead of the cheap ranker you have?"
    parser = ArgumentParser(
        prog="rerank-harness", description=description, epilog=_EPILOG, suggest_on_error=True
    )
    parser.add_argument("--version", action="version", version=f"rerank-harness {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_parser(name: str, help_text: str) -> ArgumentParser:
        if name in _UNLISTED_COMMANDS:
            return subparsers.add_parser(name, description=help_text)
        return subparsers.add_parser(name, help=help_text, description=help_text)

    def add_command(name: str, handler: Callable[..., int], help_text: str) -> ArgumentParser:
        subparser = add_parser(name, help_text)
        subparser.set_defaults(handler=handler)
        return subparser

    help_text = "compare rankers on bundled data, with no key"
    add = add_command("demo", commands.run_demo, help_text).add_argument
    add(
        "--out", type=Path, default=Path("results/demo"), metavar="DIR", help="the result directory"
    )
    add("--simulated", action="store_true", help="use simulated judges, and download nothing")
    add("--verbose", action="store_true", help=_VERBOSE_HELP)
    add("--feed", action="store_true", help="rank a recommendation feed, with simulated judges")

    help_text = "write a short experiment that runs as it is"
    add = add_command("init", commands.create_experiment, help_text).add_argument
    add(
        "directory",
        type=Path,
        nargs="?",
        default=Path(),
        metavar="DIR",
        help="where to write it (default: the current directory)",
    )

    help_text = "run an experiment, or resume it"
    add = add_command("run", commands.run_experiment, help_text).add_argument
    add("experiment", type=Path, metavar="EXPERIMENT.toml", help="the experiment file")
    add("--out", type=Path, metavar="DIR", help="the result directory; optional with --dry-run")
    add("--limit", type=int, metavar="N", help="use a seeded sample of N queries")
    help_text = "evaluate only the queries that dataset.holdout hides, into DIR/holdout"
    add("--holdout", action="store_true", help=help_text)
    add(
        "--dry-run",
        action="store_true",
        help="print the calls, tokens and cost that are not stored yet, and call no model",
    )
    add(
        "--offline",
        action="store_true",
        help="use stored calls only; a missing one makes the run incomplete",
    )
    add(
        "--fresh",
        action="store_true",
        help="repeat stored calls, searches and embeddings, or resume an unfinished --fresh run",
    )
    add(
        "--store",
        type=Path,
        metavar="PATH",
        help="the call store (default: .harness/calls.sqlite beside the experiment)",
    )
    add(
        "--against",
        type=Path,
        metavar="DIR",
        help="compare each system with its earlier result on the queries that both runs have",
    )
    add("--verbose", action="store_true", help=f"{_VERBOSE_HELP}; with --dry-run, a sample prompt")

    help_text = "compute metrics for run files"
    add = add_command("score", commands.score_runs, help_text).add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run file")
    add(
        "--qrels",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="the judgments; repeatable",
    )
    help_text = "a model's judgments of all queries; --qrels then covers a random subset"
    add("--model-qrels", type=Path, action="append", metavar="FILE", help=help_text)
    add(
        "-m",
        "--metric",
        action="append",
        dest="metrics",
        metavar="METRIC",
        help="repeatable; runs are compared on the first (default: nDCG@10 and RR@10)",
    )
    _add_json_option(add)
    add(
        "--baseline",
        metavar="RUN",
        help="the run to compare with (default: the first); naming it adds the tests to the JSON",
    )
    add("--test", choices=("t", "permutation"), default="t", help="the paired test (default: t)")
    _add_reader_options(add)
    add(
        "--grade-map",
        type=_parse_mapping,
        metavar="LABEL=GRADE,...",
        help="the number for each textual grade",
    )

    help_text = "regenerate report.html, and print Markdown"
    add = add_command("report", commands.render_report, help_text).add_argument
    add("directory", type=Path, metavar="DIR", help="the result directory")
    add("--baseline", metavar="NAME", help="compare with this system instead")
    add("--verbose", action="store_true", help=_VERBOSE_HELP)

    help_text = "tabulate saved results, with a mean over them"
    add = add_command("compare", commands.compare_results, help_text).add_argument
    add(
        "directories",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="a result directory, or a directory with one for each dataset",
    )
    _add_json_option(add)

    help_text = "print one query's rankings, prompts and replies, or the worst queries"
    add = add_command("show", commands.show_query, help_text).add_argument
    add("directory", type=Path, metavar="DIR", help="the result directory")
    add("query_id", nargs="?", metavar="QUERY_ID", help="the id of the query")
    add("--worst", type=int, metavar="N", help="list each system's N worst queries instead")
    add("--system", metavar="NAME", help="only this system")

    help_text = "write a system's scores as training data for a small model"
    add = add_command("export", commands.export_scores, help_text).add_argument
    add("directory", type=Path, metavar="RESULT", help="the result directory")
    add("--system", required=True, metavar="NAME", help="the system whose scores are written")
    add("--out", type=Path, required=True, metavar="FILE", help="the JSON Lines file to write")

    help_text = "serve an evaluated system over HTTP, with the Cohere rerank protocol"
    _add_service_options(add_command("serve", commands.serve_result, help_text))

    help_text = "derive judgments from click logs"
    _add_judgment_options(add_command("judgments", commands.build_judgments, help_text))
    help_text = "plan and analyze an A/B test or an interleaving experiment"
    _add_ab_commands(add_parser("ab", help_text))
    help_text = "fit an exploration model, or evaluate a policy from a log"
    _add_explore_commands(add_parser("explore", help_text))
    return parser


def _add_service_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, metavar="RESULT", help="the result directory")
    add("--system", metavar="NAME", help="the system (default: the one that the result recommends)")
    help_text = "the address to listen on; any but loopback needs a key (default: 127.0.0.1)"
    add("--host", default="127.0.0.1", help=help_text)
    help_text = "the port; 0 selects a free one (default: 8000)"
    add("--port", type=_parse_port, default=8000, help=help_text)
    help_text = "the environment variable with the key that clients must send as a bearer token"
    add("--api-key-env", metavar="NAME", help=help_text)
    help_text = (
        "the time limit of a query (default: the evaluated one, or else the longer of 5000 and "
        "twice the p99 latency)"
    )
    add("--deadline-ms", type=float, metavar="N", help=help_text)
    help_text = "a spend cap for the life of the process, beyond which every query falls back"
    add("--max-usd", type=float, metavar="X", help=help_text)
    help_text = "answer with the input order, and append the reranked order to shadow.jsonl"
    add("--shadow", action="store_true", help=help_text)


def _add_judgment_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_log_sources(add, required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    add(
        "--compare",
        type=Path,
        metavar="DIR",
        help="report the correlation with a BEIR or output directory, matched by query text",
    )

    add = parser.add_argument_group("the rule").add_argument
    add(
        "--model",
        choices=("auto", "sdbn", "pbm", "ips"),
        help="the click model (default: auto, which selects sdbn or pbm on held-out requests)",
    )
    add(
        "--prior",
        type=_parse_numbers,
        metavar="A,B",
        help="the Beta prior, as counts of clicks and skips (default: 1,4)",
    )
    add(
        "--propensity",
        type=_parse_numbers,
        metavar="P1,P2",
        help="for ips, the examination probability of each position "
        "(default: the log's column, or else an estimate from swaps)",
    )
    add("--clip", type=float, metavar="W", help="for ips, the maximum of 1 / propensity")
    add(
        "--thresholds",
        type=_parse_numbers,
        metavar="T1,T2",
        help="the lowest estimates that get grades 1, 2, ... (default: 0.2,0.4,0.6)",
    )
    add(
        "--min-users",
        type=int,
        metavar="N",
        help="leave labels with fewer users unjudged (default: 1)",
    )
    add("--quick-return-s", type=float, metavar="S", help="down-weight clicks with a shorter dwell")
    add(
        "--quick-return-weight",
        type=float,
        metavar="W",
        help="the weight of such a click (default: 0.25)",
    )

    add = parser.add_argument_group("the logs").add_argument
    add(
        "--feature",
        action="append",
        dest="features",
        metavar="COLUMN",
        help="an impression column to keep as a training feature; repeatable",
    )
    _add_log_options(add)


def _add_ab_commands(parser: ArgumentParser) -> None:
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    help_text = "fix the metric, the sample size, the guardrails and the salt"
    add = _add_function_command(group, "plan", "plan_ab_test", "format_ab_plan", help_text)
    add("--metric", required=True, metavar="NAME", help="the metric that decides the test")
    add("--rate", type=float, metavar="P", help="the control's value, for a 0/1 metric")
    add("--mean", type=float, metavar="M", help="the control's mean, for another metric")
    add("--sd", type=float, metavar="S", help="its standard deviation between users")
    help_text = "the absolute change to detect; negative if lower is better"
    add("--min-effect", type=float, required=True, metavar="D", help=help_text)
    help_text = (
        "a limit on another metric's absolute change, in quotes, as in 'revenue>=-0.05' or "
        "'latency_ms<=100'; repeatable"
    )
    add("--guardrail", action="append", dest="guardrails", metavar="CONDITION", help=help_text)
    _add_covariate_option(add)
    add(
        "--salt", help="the salt of the assignment (default: random, so that tests are independent)"
    )
    add(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="the plan to write; an existing one is never replaced",
    )

    help_text = "compare two arms by user"
    add = _add_function_command(
        group, "analyze", "analyze_ab_test", "format_ab_analysis", help_text
    )
    add(
        "table",
        nargs="?",
        metavar="TABLE",
        help="one or more rows for each user, instead of the two logs",
    )
    _add_log_sources(add, required=False)
    _add_unit_option(add)
    add("--arm", metavar="COLUMN", help="the column of the arm (default: arm)")
    add("--control", metavar="VALUE", help="the control's value in that column (default: control)")
    help_text = "a further column or ratio, whose p-value is uncorrected and decides nothing"
    add("--metric", action="extend", nargs="+", dest="metrics", metavar="NAME", help=help_text)
    _add_covariate_option(add)
    add("--plan", type=Path, metavar="FILE", help="the plan, without which there is no winner")
    add(
        "--treatment-share",
        type=float,
        metavar="P",
        help="the intended share of users in the treatment (default: 0.5)",
    )
    _add_json_option(add)
    _add_log_options(add)

    help_text = "test which of two interleaved rankings users prefer"
    add = _add_function_command(
        group, "interleaving", "analyze_interleaving", "format_preference", help_text
    )
    _add_log_sources(add, required=True)
    _add_unit_option(add)
    add("--team", metavar="COLUMN", help="the column with first, second or a blank (default: team)")
    _add_json_option(add)
    _add_log_options(add)


def _add_explore_commands(parser: ArgumentParser) -> None:
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    help_text = "fit harness.Explorer's model to click labels"
    add = _add_function_command(group, "fit", "fit_explorer", "format_exploration_model", help_text)
    add("labels", type=Path, metavar="LABELS", help="the output directory of judgments, or a table")
    help_text = "a column that judgments --feature kept; repeatable"
    add(
        "--feature", action="append", required=True, dest="features", metavar="NAME", help=help_text
    )
    add(
        "--min-users",
        type=int,
        metavar="N",
        help="a pair with N users is not explored again (default: 20)",
    )
    add("--out", type=Path, required=True, metavar="FILE", help="the model to write")
    _add_reader_options(add)

    help_text = "estimate a policy's mean reward from another policy's log"
    add = _add_function_command(
        group, "off-policy", "estimate_off_policy", "format_off_policy", help_text
    )
    add("table", type=Path, metavar="TABLE", help="one row for each logged action")
    add("--reward", required=True, metavar="COLUMN", help="the action's reward")
    add("--propensity", required=True, metavar="COLUMN", help="the action's logged probability")
    add("--target", metavar="COLUMN", help="its probability under the target policy")
    add("--uniform", type=int, metavar="N", help="the target is uniform over N actions")
    _add_json_option(add)
    _add_reader_options(add)


def _add_function_command(
    group: _SubParsersAction[ArgumentParser], name: str, function: str, view: str, help_text: str
) -> AddArgument:
    parser = group.add_parser(name, help=help_text, description=help_text)
    parser.set_defaults(handler=partial(commands.run_function, function, view))
    return parser.add_argument


def _add_log_sources(add: AddArgument, required: bool) -> None:
    add("--impressions", type=Path, required=required, metavar="FILE", help="the impression log")
    add("--outcomes", type=Path, required=required, metavar="FILE", help="the event log")


def _add_unit_option(add: AddArgument) -> None:
    add("--unit", metavar="COLUMN", help="the column of the user ID (default: user_id)")


def _add_json_option(add: AddArgument) -> None:
    add("--json", action="store_true", dest="as_json", help="print JSON")


def _add_covariate_option(add: AddArgument) -> None:
    help_text = (
        "for CUPED, a column or a ratio from before the assignment, which narrows the interval "
        "and may be blank for new users; repeatable"
    )
    add(
        "--covariate",
        type=_parse_covariate,
        action="append",
        dest="covariates",
        metavar="METRIC=COLUMN",
        help=help_text,
    )


def _parse_covariate(text: str) -> tuple[str, str]:
    metric, _, column = map(str.strip, text.rpartition("="))
    if not (metric and column):
        raise ArgumentTypeError(f"expected METRIC=COLUMN, got '{text}'")
    return metric, column


def _add_log_options(add: AddArgument) -> None:
    add("--since", metavar="TIME", help="use requests from this time on")
    add("--before", metavar="TIME", help="use requests and events before this time")
    add(
        "--window-s",
        type=float,
        metavar="S",
        help="ignore outcomes this many seconds after their impression (default: 1800)",
    )
    add(
        "--click-event",
        action="append",
        dest="click_events",
        metavar="NAME",
        help="an event that counts as a click; repeatable (default: click)",
    )
    add(
        "--timezone",
        metavar="ZONE",
        help="the time zone of timestamps without an offset (default: UTC)",
    )
    add("--dates", choices=("dmy", "mdy", "ymd"), help="how to read 03/04/2026 or 26-03-04")
    _add_reader_options(add)


def _add_reader_options(add: AddArgument) -> None:
    add(
        "--column",
        type=_parse_column,
        action="append",
        dest="columns",
        metavar="NAME=YOURS",
        help="your own name for a column, as in grade=Stars; repeatable",
    )
    help_text = "the encoding of all text files, or of the named ones (default: utf-8)"
    add("--encoding", type=_parse_encoding, metavar="[FILE=]NAME,...", help=help_text)


def _parse_port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise ArgumentTypeError(f"expected an integer from 0 to 65535, got '{text}'")
    return int(text)


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(
            f"expected comma-separated numbers, such as 1,0.5, got '{text}'"
        ) from None


def _parse_encoding(text: str) -> str | dict[str, str]:
    return _parse_mapping(text) if "=" in text else text


def _parse_mapping(text: str) -> dict[str, str]:
    items = [item.rpartition("=") for item in text.split(",")]
    if not all(key.strip() for key, _, _ in items):
        raise ArgumentTypeError(f"expected KEY=VALUE pairs separated by commas, got '{text}'")
    return {key.strip(): value.strip() for key, _, value in items}


def _parse_column(text: str) -> tuple[str, str]:
    name, separator, column_name = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"expected NAME=YOURS, such as grade=Rating, got '{text}'")
    return name.strip(), column_name.strip()
