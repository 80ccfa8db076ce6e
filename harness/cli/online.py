"""The `ab` and `explore` commands. Each option is a keyword of the Python function."""

import json
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, _SubParsersAction
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
from harness.cli.commands import ExitStatus
from harness.cli.console import print_message
from harness.core import InputError

type AddArgument = Callable[..., object]
type AddOptions = Callable[[AddArgument], None]
_UNLISTED_COMMANDS = "judgments", "explore"  # only the epilog of `--help` names them


def add_subparser(
    subparsers: _SubParsersAction[ArgumentParser], name: str, help_text: str
) -> ArgumentParser:
    if name in _UNLISTED_COMMANDS:
        return subparsers.add_parser(name, description=help_text)
    return subparsers.add_parser(name, help=help_text, description=help_text)


def add_online_commands(
    subparsers: _SubParsersAction[ArgumentParser],
    add_reader_options: AddOptions,
    add_log_options: AddOptions,
) -> None:
    """Registers the commands.

    Args:
        subparsers: The program's commands.
        add_reader_options: Adds the options of a table.
        add_log_options: Adds those, and the options of the impression and outcome logs.
    """

    def add_group(name: str, help_text: str) -> _SubParsersAction[ArgumentParser]:
        parser = add_subparser(subparsers, name, help_text)
        return parser.add_subparsers(required=True, metavar="COMMAND")

    group = add_group("ab", "plan and analyze an A/B test or an interleaving experiment")
    help_text = "fix the metric, the sample size, the guardrails and the salt"
    add = _add_command(group, "plan", "plan_ab_test", "format_ab_plan", help_text)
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
    add = _add_command(group, "analyze", "analyze_ab_test", "format_ab_analysis", help_text)
    add(
        "table",
        nargs="?",
        metavar="TABLE",
        help="one or more rows for each user, instead of the two logs",
    )
    _add_log_sources(add, required=False)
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
    add_log_options(add)

    help_text = "test which of two interleaved rankings users prefer"
    add = _add_command(
        group, "interleaving", "analyze_interleaving", "format_preference", help_text
    )
    _add_log_sources(add, required=True)
    add("--team", metavar="COLUMN", help="the column with first, second or a blank (default: team)")
    _add_json_option(add)
    add_log_options(add)

    group = add_group("explore", "fit an exploration model, or evaluate a policy from a log")
    help_text = "fit harness.Explorer's model to click labels"
    add = _add_command(group, "fit", "fit_explorer", "format_exploration_model", help_text)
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
    add_reader_options(add)

    help_text = "estimate a policy's mean reward from another policy's log"
    add = _add_command(group, "off-policy", "estimate_off_policy", "format_off_policy", help_text)
    add("table", type=Path, metavar="TABLE", help="one row for each logged action")
    add("--reward", required=True, metavar="COLUMN", help="the action's reward")
    add("--propensity", required=True, metavar="COLUMN", help="the action's logged probability")
    add("--target", metavar="COLUMN", help="its probability under the target policy")
    add("--uniform", type=int, metavar="N", help="the target is uniform over N actions")
    _add_json_option(add)
    add_reader_options(add)


def _add_command(
    group: _SubParsersAction[ArgumentParser], name: str, function: str, view: str, help_text: str
) -> AddArgument:
    # An omitted option is not passed, so that the function's default applies.
    parser = group.add_parser(
        name, help=help_text, description=help_text, argument_default=SUPPRESS
    )
    parser.set_defaults(handler=partial(_run_function, function, view))
    return parser.add_argument


def _run_function(function: str, view: str, as_json: bool = False, **options: Any) -> ExitStatus:
    """Calls a public function and prints its result. Both are named, so that they load lazily."""
    from harness.report import online

    for name in options.keys() & {"columns", "covariates"}:
        if len(values := dict(options[name])) < len(options[name]):
            raise InputError(f"--{name.removesuffix('s')} has the same name twice")
        options[name] = values
    result = getattr(harness, function)(**options)
    print_message(json.dumps(result, indent=2) if as_json else getattr(online, view)(result))
    if "out" in options:
        print_message(f"\nSaved in {options['out']}")
    return ExitStatus.SUCCESS


def _add_log_sources(add: AddArgument, required: bool) -> None:
    add("--impressions", type=Path, required=required, metavar="FILE", help="the impression log")
    add("--outcomes", type=Path, required=required, metavar="FILE", help="the event log")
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
