"""Trace an op back to the module and the source line that ran it."""

import linecache
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from traceback import FrameSummary, walk_stack
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple

from torch import nn

from lightning_guard.compat.autograd import newest_node_number, running_node_number
from lightning_guard.compat.dispatch import Op, op_name
from lightning_guard.engine.ops.code_owner import code_owner, is_installed, is_within
from lightning_guard.findings.render import CALLER, OWN_LINE

_Kind = Literal["user", "library", "framework", "engine", "checkpoint", "ours"]
# Hubs, such as torch's and Hugging Face's, download code into the cache.
_HUB_FOLDER = f"{os.sep}.cache{os.sep}"
_CONTEXT_LINES = 1


class Site(NamedTuple):
    """Where an op ran.

    Attributes:
        op: For a derivative, the forward op: backward names mislead (`acos` shows as `rsqrt`).
        own_line: The user's nearest `(file, line)`, when `file` is in a library. If the step itself
            is a library's, this is its line.
        derivative: The op belongs to the derivative that torch supplies for `op`.
    """

    op: str
    module: str | None = None
    file: str | None = None
    line: int | None = None
    own_line: tuple[str, int] | None = None
    backward: bool = False
    derivative: bool = False

    @property
    def is_in_library(self) -> bool:
        return bool(self.own_line) or _is_library_file(self.file or "")

    @property
    def is_custom_backward(self) -> bool:
        """Whether it is a line of a custom `backward` or of a hook."""
        return self.backward and not self.derivative and self.file is not None

    def fields(self) -> dict[str, Any]:
        """Return the fields of a finding that say where."""
        return {"op": self.op or None, "module": self.module, "file": self.file, "line": self.line}

    def evidence(self) -> dict[str, Any]:
        """Return the `source` evidence, with the user's own line among the `facts`."""
        evidence: dict[str, Any] = {"facts": {}}
        if self.file and self.line and linecache.getline(self.file, self.line):
            first = max(self.line - _CONTEXT_LINES, 1)
            lines = linecache.getlines(self.file)[first - 1 : self.line + _CONTEXT_LINES]
            evidence["source"] = {"first_line": first, "lines": [text.rstrip() for text in lines]}
        if self.own_line:
            file, line = self.own_line
            label = CALLER if _is_library_file(file) else OWN_LINE
            if label == OWN_LINE:
                evidence["own_file"], evidence["own_line"] = file, line
            evidence["facts"][label] = f"{file}:{line} {linecache.getline(file, line).strip()}"
        return evidence


class SiteFinder:
    """Gives the site of each op of one run. Call it for every op, from `__torch_dispatch__`."""

    def __init__(self, root: nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules()}
        self._forward_sites: dict[int, Site] = {}
        self._newest_node = newest_node_number()

    def __call__(self, op: Op) -> Site:
        site, recomputing, lacks_user = self._from_stack(display_name(op), sys._getframe(1))
        node = running_node_number()
        forward = None if node is None else self._forward_sites.get(node)
        if forward and lacks_user:  # the backward engine called a library, for this forward line
            site = site._replace(own_line=forward.own_line)
        if node is not None and not recomputing:
            if forward is None:
                site = site._replace(backward=True)
            elif site.file is None:
                site = forward._replace(backward=True, derivative=True)
            else:  # a line of a custom `backward`, or of a hook
                site = site._replace(module=forward.module, backward=True)
        # An op's node is made just before the op runs, and a custom Function's before its first.
        if (newest := newest_node_number()) != self._newest_node:
            self._newest_node = newest
            self._forward_sites[newest] = site
        return site

    def at(self, frame: FrameType | None, op: str) -> Site:
        """Return the site of a call in a forward pass, which `frame` or its caller makes."""
        return self._from_stack(op, frame)[0]

    def _from_stack(self, op: str, frame: FrameType | None) -> tuple[Site, bool, bool]:
        """Read the frames up to the rerun or the backward engine, whichever called the step.

        Also say whether a checkpoint is recomputing, and whether every frame is a library's.
        """
        module: str | None = None
        place: tuple[str, int] | None = None
        own_line: tuple[str, int] | None = None
        outermost: tuple[str, int] | None = None
        recomputing = in_library = False
        while frame is not None:
            code = frame.f_code
            kind = _classify(code.co_filename, code.co_name, frame.f_globals.get("__name__"))
            if kind == "engine" or (kind == "ours" and place is not None):
                break
            if kind == "checkpoint":
                recomputing |= place is not None or module is not None
            elif kind in ("user", "library") and place is None:
                place, in_library = (code.co_filename, frame.f_lineno), kind == "library"
            elif kind == "user" and own_line is None and in_library:
                own_line = (code.co_filename, frame.f_lineno)
            elif kind == "library":
                outermost = (code.co_filename, frame.f_lineno)
            if module is None and code.co_varnames[:1] == ("self",):
                module = self._names.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        file, line = place or (None, None)
        lacks_user = in_library and own_line is None
        if lacks_user and outermost and outermost[0] != file:  # the step is a library's too
            own_line = outermost
        return Site(op, module, file, line, own_line), recomputing, lacks_user


def calling_line() -> tuple[str, int] | None:
    """Return the file and the line that a site would have here."""
    for frame, line in walk_stack(sys._getframe(1)):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if _classify(file, function, frame.f_globals.get("__name__")) in ("user", "library"):
            return file, line
    return None


def site_in(stack: Sequence[FrameSummary]) -> Site | None:
    """Return the innermost line of a stack that is not torch's, Lightning's or Python's own.

    The stack may come from another process, so its modules are known only by their files.
    """
    modules = {
        vars(each).get("__file__"): name
        for name, each in sys.modules.copy().items()
        if isinstance(each, ModuleType)
    }
    kinds = [_classify(each.filename, each.name, modules.get(each.filename)) for each in stack]
    places = [n for n, kind in enumerate(kinds) if kind in ("user", "library")]
    if not places:
        return None
    frame, own = stack[last := places[-1]], [stack[n] for n in places if kinds[n] == "user"]
    own_line = (own[-1].filename, own[-1].lineno or 0) if own and kinds[last] != "user" else None
    return Site("", None, frame.filename, frame.lineno, own_line)


def parse_stack(text: str) -> list[FrameSummary]:
    """Read the frames in a printed traceback or in faulthandler's output, in the same order."""
    frames = re.findall(r'(?m)^ *File "(.*)", line (\d+),? in (.*)$', text)
    return [FrameSummary(file, int(line), name, lookup_line=False) for file, line, name in frames]


@cache
def display_name(op: Op) -> str:
    """Return an op's name as users know it: `softmax` for `aten._softmax.default`."""
    name = op_name(op).strip("_").removesuffix("_forward").removesuffix("_for_cpu")
    for prefix in ("native_", "cudnn_", "mkldnn_", "miopen_", "safe_"):
        name = name.removeprefix(prefix)
    if name.startswith("scaled_dot_product"):
        return "scaled_dot_product_attention"
    return {"to_copy": "to", "addmm": "linear", "mm": "matmul", "bmm": "matmul"}.get(name, name)


@cache
def _classify(file: str, function: str, module: str | None) -> _Kind:
    owner = code_owner(module)
    if function in ("__torch_dispatch__", "__torch_function__") or file.startswith("<frozen"):
        return "framework"
    if module == "torch.utils.checkpoint":
        return "checkpoint"
    if owner == "framework" and function == "_engine_run_backward":
        return "engine"
    # A line of a metric or of NumPy can be at fault, as a line of any other library can.
    if is_within(module, ("torchmetrics", "numpy")) or _is_generated(file, module):
        return "library"
    if owner == "user" and _is_library_file(file):
        return "library"
    return "framework" if owner == "python" else owner


def _is_library_file(file: str) -> bool:
    return is_installed(file) or _HUB_FOLDER in file


def _is_generated(file: str, module: str | None) -> bool:
    """torch.fx compiles a string; PyTorch Geometric imports a temporary file named after it."""
    return file.startswith(("<eval_with_key>", os.path.join(tempfile.gettempdir(), f"{module}_")))
