"""Write `docs/causes.md` from the code that words each fix: `python -m tests.causes_page`.

A check's table of hints is used if it lists the cause. Otherwise the `hint` argument is read from
the source of the first `Diagnosis(...)` with that cause. Where the code chooses between texts, the
page gets the last branch, which is the general one, or the first entry of a table.
"""

import ast
import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import lightning_guard
from lightning_guard.checks.anomaly import hints as anomaly_hints
from lightning_guard.checks.gradient import verdict as gradient_verdict
from lightning_guard.checks.memory import hints as memory_hints
from lightning_guard.registry import CHECKS

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "causes.md"
INTRODUCTION = """\
# Causes and fixes

Every report begins with a check and a cause, such as `update/no_gradient`, and
`Guard(ignore=["no_gradient"])` silences that cause. Each row quotes the start of one fix; your
report has the one that fits your case. Notes, such as `not_checked`, need no fix and are left out.
`make causes` generates this page from the code.
"""
PAGES = {
    "gradient": "gradients",
    "anomaly": "anomalies",
    "update": "updates",
    "learning": "learning",
    "progress": "hangs",
    "memory": "memory",
}
NOTES = ("not_checked", "resolved", *gradient_verdict.PASSING)
HINT_TABLES = {
    "anomaly": {cause: by_op[None] for cause, by_op in anomaly_hints._HINTS.items()},
    "gradient": gradient_verdict._HINTS,
    "memory": {kind.removesuffix(" memory"): hint for kind, hint in memory_hints._HINTS.items()},
}
BEGIN_WITH_A_REASON = ("nonfinite_metric",)
DIAGNOSES = ("Diagnosis", "Fault", "GradientVerdict")
UNKNOWN = "N"
"""Stands for what only a run can tell, which in a fix is a number."""


class Source:
    """Finds the text that an expression of a module can have, without running its functions."""

    def __init__(self, path):
        nodes = ast.walk(ast.parse(path.read_text()))
        self.name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        self.functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]

    def calls(self, *names):
        """Return each call of these names with the function around it, in the file's order."""
        found = [
            (node, function)
            for function in self.functions
            for node in ast.walk(function)
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names
        ]
        return sorted(found, key=lambda pair: pair[0].lineno)

    def value(self, node, function):
        match node:
            case ast.Constant(value):
                return value
            case ast.Tuple(items):
                return tuple(self.value(item, function) for item in items)
            case ast.JoinedStr(parts):
                return "".join(str(self.value(part, function)) for part in parts)
            case ast.FormattedValue(inner):
                return self.value(inner, function)
            case ast.IfExp(_, first, last) | ast.BoolOp(_, [first, last]):
                return self.value(last, function) or self.value(first, function)
            case ast.Subscript(table) | ast.Call(ast.Attribute(table, "get")):
                entries = self.value(table, function)
                return next(iter(entries.values())) if isinstance(entries, dict) else UNKNOWN
            case ast.Call(ast.Attribute(template, "format"), _, keywords):
                fields = {each.arg: self.value(each.value, function) for each in keywords}
                text = self.value(template, function)
                return text.format_map(defaultdict(lambda: UNKNOWN, fields))
            case ast.Call(ast.Name(name)):
                if called := next((each for each in self.functions if each.name == name), None):
                    return self.value(getattr(called.body[-1], "value", None), called)
            case ast.Name(name):
                return self.variable(name, function)
        return UNKNOWN

    def variable(self, name, function):
        """Follow a name to its last assignment, to its function's first caller, or to a global."""
        assignments = [n for n in ast.walk(function) if isinstance(n, ast.Assign | ast.NamedExpr)]
        for node in sorted(assignments, key=lambda each: -each.lineno):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if (place := place_of(name, target)) is not None:
                source = node.value
                while place and isinstance(source, ast.Tuple):
                    source = source.elts[place.pop(0)]
                value = self.value(source, function)
                for index in place:
                    value = value[index] if isinstance(value, tuple) else UNKNOWN
                return value
        parameters = [each.arg for each in function.args.args]
        if name in parameters and (callers := self.calls(function.name)):
            call, caller = callers[0]
            return self.value(argument(call, parameters.index(name), name), caller)
        return vars(import_module(self.name)).get(name, UNKNOWN)


def place_of(name, target):
    """Return the indices that lead to a name in the target of an assignment, or `None`."""
    for index, item in enumerate(getattr(target, "elts", ())):
        if (place := place_of(name, item)) is not None:
            return [index, *place]
    return [] if getattr(target, "id", None) == name else None


def argument(call, position, name):
    by_name = (each.value for each in call.keywords if each.arg == name)
    return call.args[position] if position < len(call.args) else next(by_name, None)


def worded_in_calls(check):
    """Return by cause the fix of its first diagnosis. A note's serves only if there is no other."""
    fixes, of_notes = {}, {}
    for path in sorted((ROOT / "lightning_guard" / "checks" / check).rglob("*.py")):
        source = Source(path)
        for call, function in source.calls(*DIAGNOSES):
            cause = getattr(argument(call, 0, "cause"), "value", None)
            if not isinstance(cause, str) or cause in (*NOTES, *HINT_TABLES.get(check, ())):
                continue
            if hint := argument(call, 2, "hint"):
                fix = source.value(hint, function)
            else:  # a note of one line ends with its advice
                fix = sentences(source.value(argument(call, 1, "summary"), function))[-1]
            is_note = getattr(argument(call, 4, "severity"), "value", None) == "note"
            (of_notes if is_note else fixes).setdefault(cause, fix)
    return of_notes | fixes


def sentences(text):
    return re.split(r"(?<=[^.]\.) (?=[A-Z`])", text)


def opening(cause, fix):
    """Return a fix's first sentence of advice, up to a semicolon outside parentheses."""
    advice = sentences(fix)[cause in BEGIN_WITH_A_REASON]
    return re.split(r"; (?![^(]*\))", advice)[0].rstrip(".") + "."


def page():
    lines = [INTRODUCTION]
    for check, entry in CHECKS.items():
        fixes = worded_in_calls(check) | HINT_TABLES.get(check, {})
        lines += [f"## [{entry.callback}]({PAGES[check]}.md)", "", "| Cause | Fix |", "|---|---|"]
        for cause in getattr(lightning_guard, entry.callback).causes:
            if cause in NOTES:
                continue
            if fixes.get(cause, UNKNOWN) == UNKNOWN:
                raise LookupError(f"No fix was found in the code for {check}/{cause}.")
            lines.append(f"| `{cause}` | {opening(cause, fixes[cause])} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
