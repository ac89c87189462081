"""print what each key has used, from the usage plugin's database"""

import argparse
import contextlib
import csv
import json
import re
import sys
from typing import Any

from tokenweir_plugins.usage import Usage
from tokenweir_plugins.usage.database import Database, Totals
from tokenweir_plugins.usage.ledger import said
from tokenweir_plugins.usage.report import read_groups, read_moment, report

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NOT_TEXT = re.compile(rf"true|false|({_MONTHS})[a-z]*[-\d ,./]+", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    times = "such as 7d, 12h, today, week, month or 2026-03-01"
    parser.add_argument("--since", metavar="TIME", help=f"{times}; by default, from the start")
    parser.add_argument("--until", metavar="TIME", help="up to but not including this time")
    groups = "key (the default), model or day, or several as in key,day"
    parser.add_argument("--by", action="append", metavar="GROUPS", help=groups)
    parser.add_argument("--key", metavar="NAME", help="only this key's requests")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV")


def run(arguments: argparse.Namespace, entries: list[Usage]) -> None:
    zone = entries[0].zone
    try:
        by = read_groups(arguments.by or ["key"])
        since, until = (read_moment(n, getattr(arguments, n), zone) for n in ("since", "until"))
    except ValueError as error:
        sys.exit(f"tokenweir: --{error}")
    addresses = {each.address.identity: each.address for each in entries}.values()
    with contextlib.ExitStack() as stack:
        databases = [stack.enter_context(contextlib.closing(Database(a))) for a in addresses]
        for address, database in zip(addresses, databases, strict=True):
            try:
                database.connect()
            except FileNotFoundError:
                sys.exit(f"tokenweir: there is no {address} yet; `tokenweir serve` makes it")
            except Exception as error:
                sys.exit(f"tokenweir: cannot read {address}: {said(error)}")
        found = report(databases, zone, since, until, by, arguments.key)
    columns = [*by, *Totals._fields]
    if arguments.json:
        print(json.dumps(found, indent=2))
    elif arguments.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(
            [_csv_cell(name, line[name]) for name in columns] for line in found["data"]
        )
    else:
        _print_table(by, found)


def _csv_cell(column: str, value: Any) -> str:
    if column == "cost":
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if column not in ("key", "model") or not value:
        return str(value)
    # A spreadsheet would run "=cmd()" as a formula, and make a number or a date of "007" or "1-2".
    # Some split a line at semicolons, and so may find a formula after one.
    is_word = value[0].isalpha() and not _NOT_TEXT.fullmatch(value)
    return ("" if is_word else "'") + _printable(value).replace(";", ";'")


def _printable(name: str) -> str:
    """A client chooses the model's name, which could hold a terminal's control codes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def _print_table(by: list[str], found: dict[str, Any]) -> None:
    counts = [name for name in Totals._fields if name not in ("cost", "unpriced")]
    total = dict.fromkeys(by, " ") | {by[0]: "total"} | found["total"]
    has_cost = total["cost"] > 0
    table = [[*by, *(name.removesuffix("_tokens") for name in counts), *["cost"] * has_cost]]
    for line in [*found["data"], total]:
        names = [_printable(line[name]) or "(none)" for name in by]
        cost = [f"{line['cost']:,.{2 if total['cost'] >= 100 else 6}f}"] * has_cost
        table.append([*names, *(f"{line[name]:,}" for name in counts), *cost])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        sides = [str.ljust] * len(by) + [str.rjust] * (len(row) - len(by))
        print("  ".join(pad(c, width) for pad, c, width in zip(sides, row, widths, strict=True)))
    if has_cost and total["unpriced"]:
        print(f"Requests whose model had no price: {total['unpriced']:,}")
