"""Trace a step that raised or gave up: which value did an op refuse, or the code test?"""

import dis
import traceback
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.classify import OpFault
from lightning_guard.checks.anomaly.trace.origins import (
    Origin,
    Taint,
    by_axis,
    most_relevant,
    only_copied,
)
from lightning_guard.checks.anomaly.trace.taint import NanTracer, bad_inputs
from lightning_guard.compat.dispatch import all_arguments, call_with, result_names, tensors_in
from lightning_guard.compat.tensors import storage_key
from lightning_guard.engine.ops.mode import OpCall
from lightning_guard.engine.tensors.describe import describe_tensor, spell, spell_dtype
from lightning_guard.engine.tensors.finite import first_index, is_inexact

# The domains that ops insist on, from the widest to the narrowest.
_DOMAINS = ((0, None), (1e-4, None), (0, 1), (0.5, 0.5))
_NEGATIONS = ("bitwise_not", "logical_not")
# A test of a value may lead to these, but they are no answer to it.
_BUGS = (
    AttributeError,
    LookupError,
    TypeError,
    NameError,
    ImportError,
    NotImplementedError,
    OSError,
)
_LINES_FROM_TEST_TO_RAISE = 12


class _ValueTest(NamedTuple):
    """A comparison that a mask derives from. `is_direct` unless the mask has been negated."""

    call: OpCall
    result: Tensor
    is_direct: bool = True


class _Decision(NamedTuple):
    """A mask that Python has read as one truth value."""

    call: OpCall
    answer: bool
    tests: list[_ValueTest]


class DecisionTracer(NanTracer):
    """Also notes what the step's control flow depended on.

    Args:
        overrule: The number of a decision that gets the opposite answer.

    Attributes:
        last_read: The origins of the last non-finite value that any op read.
        tested: The origins of all non-finite values that the step computed and then tested.
        decisions: How many tests of tensors the step has branched on.
    """

    def __init__(self, module: nn.Module, *, overrule: int | None = None) -> None:
        super().__init__(module)
        self.last_read: Taint = {}
        self.tested: Taint = {}
        self.decisions, self._overrule = 0, overrule
        self._latest: _Decision | None = None
        self._refusal: tuple[str, Origin | None] | None = None
        self._masks: WeakKeyDictionary[Any, list[_ValueTest]] = WeakKeyDictionary()
        self._failed_matrices: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()

    def refused_by_op(self, error: BaseException) -> Origin | None:
        """Return the value for which an op raised this error."""
        text, origin = self._refusal or ("", None)
        return origin if text in f"{error} {error.__context__}" else None

    def refused_by_code(self, error: BaseException) -> Origin | None:
        """Return the value whose test came just before this error's `raise`. That is no proof."""
        if self._latest is None or isinstance(error, _BUGS):
            return None
        if not _is_raised_after(error, self._latest.call):
            return None
        # The elements that make `all()` false are false, and those that make `any()` true are true.
        for call, result, is_direct in self._latest.tests:
            bad = result if self._latest.answer == is_direct else ~result
            if bad.any():
                operand = call.reads[0]
                known = self._failed_matrices.get(storage_key(operand))
                return known or self._origin(call, "input", operand, bad, "code")
        return None

    def on_op(self, call: OpCall) -> Any:
        bad = bad_inputs(call)
        self.last_read = self.inherited(bad, call.site) or self.last_read
        try:
            result = super().on_op(call)
        except RuntimeError as error:
            self._refusal = str(error), None if bad else self._refused_operand(call)
            raise
        outputs = tensors_in(result)
        if not any(map(is_inexact, outputs)):
            for taint in map(self.taint_of, bad):
                computed = {o: t for o, t in taint.items() if o.kind == "op" or not only_copied(t)}
                self.tested = most_relevant(computed | self.tested)
        if "info" in result_names(call.op) and not bad:
            self._note_matrices(call, outputs[result_names(call.op).index("info")])
        elif isinstance(result, bool):
            return self._decide(call, result)
        elif outputs and outputs[0].dtype is torch.bool and not call.is_view:
            self._masks[storage_key(outputs[0])] = self._tests_behind(call, outputs[0])
        return result

    def _tests_behind(self, call: OpCall, mask: Tensor) -> list[_ValueTest]:
        first = next(iter(call.reads), None)
        if first is not None and (is_inexact(first) or storage_key(first) in self._failed_matrices):
            return [_ValueTest(call, mask)] if first.shape == mask.shape else []
        is_kept = call.site.op not in _NEGATIONS
        tests = [test for each in call.reads for test in self._masks.get(storage_key(each), ())]
        return [test._replace(is_direct=test.is_direct == is_kept) for test in tests]

    def _decide(self, call: OpCall, answer: bool) -> bool:
        if not (tests := call.reads and self._masks.get(storage_key(call.reads[0]))):
            return answer
        self.decisions += 1
        self._latest = _Decision(call, answer, tests)
        return answer != (self.decisions == self._overrule)

    def _note_matrices(self, call: OpCall, info: Tensor) -> None:
        """Note the matrices that a factorisation has failed on. Only a later op raises for them."""
        if (bad := info != 0).any():
            origin = self._origin(call, "matrix", call.reads[0], bad, "op")
            self._failed_matrices[storage_key(info)] = origin

    def _refused_operand(self, call: OpCall) -> Origin | None:
        """Find the operand whose values are the trouble: with others of its shape, the op runs."""
        for tensor in call.reads:
            if known := self._failed_matrices.get(storage_key(tensor)):
                return known
        op, args, kwargs, _ = call
        arguments = all_arguments(op, args, kwargs).items() if op.namespace == "aten" else ()
        for name, operand in arguments:
            is_real = isinstance(operand, Tensor) and operand.is_floating_point()
            for low, high in _DOMAINS if is_real else ():
                try:
                    call_with(op, args, kwargs, **{name: (mended := operand.clamp(low, high))})
                except RuntimeError:
                    continue
                if (bad := mended != operand).any():
                    label = "input" if name == "self" else name
                    return self._origin(call, label, operand, bad, "op")
        return None

    def _origin(
        self, call: OpCall, name: str, operand: Tensor, bad: Tensor, by: Literal["op", "code"]
    ) -> Origin:
        element = first_index(bad)
        value = operand.detach()[element].cpu()
        number = _least_eigenvalue(value) if value.ndim == 2 else value.flatten()[0].item()
        dtype, operands = spell_dtype(operand.dtype), {name: describe_tensor(operand)}
        fault = OpFault("domain", spell(number), dtype, call.site.op, 1, operands, refused_by=by)
        fault.value = abs(number) if isinstance(number, complex) else number
        origin = Origin("op", call.site, bad=by_axis(bad), op_fault=fault, element=element)
        origin.fed_by = self.source_of(operand)
        return origin


def _least_eigenvalue(matrix: Tensor) -> float:
    """For a matrix that is not symmetric, return the least singular value."""
    matrix = matrix.to(torch.complex128)
    is_symmetric = matrix.shape[0] == matrix.shape[1] and matrix.allclose(matrix.mH)
    return float((torch.linalg.eigvalsh if is_symmetric else torch.linalg.svdvals)(matrix).min())


def _is_raised_after(error: BaseException, test: OpCall) -> bool:
    last, file, line = error.__traceback__, test.site.file, test.site.line or 0
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    frames = traceback.walk_tb(error.__traceback__)
    lines = [number for frame, number in frames if frame.f_code.co_filename == file]
    return bool(lines) and abs(lines[-1] - line) <= _LINES_FROM_TEST_TO_RAISE
