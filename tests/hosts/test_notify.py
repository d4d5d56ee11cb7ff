import asyncio
import copy
import pickle
import warnings

import pytest

from lightning_guard import AnomalyLocator, Guard, GuardError, GuardWarning, read_findings
from tests.checks.anomaly.programs import Model, make_loader
from tests.support import alarms, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
HEARD = []


def hear(finding):
    HEARD.append((finding, read_findings(".")[-1]))


@pytest.mark.parametrize("notify", [hear, f"{__name__}.hear", f"{__name__}:hear"])
def test_it_gets_the_error_once_stored_and_no_note(notify):
    HEARD.clear()
    with pytest.raises(GuardError) as caught:
        quiet_trainer(Guard(notify=notify)).fit(Model(), make_loader(bad=[9]))
    assert [(caught.value.finding, caught.value.finding)] == HEARD


def test_its_failure_costs_one_warning():
    def fail(finding):
        calls.append(finding)
        raise ConnectionError("no route")

    calls, guard = [], Guard(anomaly=AnomalyLocator(on_finding="skip", patience=1), notify=fail)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(GuardError):
        quiet_trainer(guard).fit(Model(), make_loader(bad=[5, 9]))
    assert len(calls) == 2
    assert sum("`notify`: ConnectionError: no route" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    "wrong", ["no_such_module.send", "math.nothing", "math.pi", "a b", 3, asyncio.sleep]
)
def test_what_is_no_function_is_refused_at_once(wrong):
    with pytest.raises(ValueError, match="`notify`"):
        Guard(notify=wrong)


def test_a_librarys_copy_notifies_the_same_object():
    class Inbox(list):
        def take(self, finding):
            self.append(finding)

    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"), notify=(inbox := Inbox()).take)
    quiet_trainer(twin := copy.deepcopy(guard)).fit(Model(), make_loader(bad=[9]))
    assert (inbox, guard.findings) == (alarms(twin.findings), [])
    assert len(inbox) == 1
    assert copy.copy(Guard(notify=(send := lambda finding: None))).notify is send


def test_a_function_that_cannot_be_pickled_does_not_fail_a_checkpoint():
    assert pickle.loads(pickle.dumps(Guard(notify=hear))).notify is hear
    with pytest.warns(GuardWarning, match="without its `notify`"):
        assert pickle.loads(pickle.dumps(Guard(notify=lambda finding: None))).notify is None
