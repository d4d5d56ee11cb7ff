"""Turn verdicts into findings: each once, and on all ranks together."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_guard.checks.update import messages
from lightning_guard.checks.update.metrics import Metrics
from lightning_guard.checks.update.verdict import Verdict
from lightning_guard.engine.monitor import Reporter
from lightning_guard.engine.schedule import is_look
from lightning_guard.observe.parameters import Roster
from lightning_guard.observe.replicas import Replicas


class _News(NamedTuple):
    """Some ranks' verdicts, each with its rank, and enough digests to show whether they differ."""

    verdicts: list[tuple[int, Verdict]]
    digests: set[int | None]


class Outbox:
    """Each rank finds for itself. The replicas' digests travel with the verdicts."""

    def __init__(self, reporter: Reporter, roster: Roster, metrics: Metrics) -> None:
        self._reporter, self._host, self._ranks = reporter, reporter.host, reporter.ranks
        self._roster, self._metrics = roster, metrics
        self._waiting: list[Verdict] = []
        self._published: dict[tuple[object, ...], set[str]] = {}
        self._replicas: Replicas | None = None

    def training_started(self) -> None:
        host, parallelism = self._host, self._host.parallelism
        if parallelism.is_replicated and not parallelism.may_drift and host.world_size > 1:
            self._replicas = Replicas(host, self._ranks)

    def keep(self, verdicts: Iterable[Verdict]) -> None:
        self._waiting += filter(self._is_new, verdicts)

    def batch_ended(self, batches: int) -> None:
        """Ranks go by batches, since their optimizers may not all step equally often."""
        if self._ranks.world_size == 1:
            if self._waiting:
                self.send()
            return
        updates, rest = divmod(batches, self._host.accumulation)
        if rest == 0 and is_look(updates):
            self.send()
            if self._replicas and is_look(updates, is_in_doubt=False):
                self._replicas.take()

    def send(self, *, is_alone: bool = False) -> None:
        """A collective, unless this rank `is_alone`."""
        waiting, self._waiting = self._waiting, []
        news = _News([(self._host.rank, verdict) for verdict in waiting], set())
        if self._ranks.world_size > 1 and not is_alone:
            replicas = self._replicas
            news.digests.add(replicas.digest() if replicas else None)
            news = self._ranks.reduce(news, _merged)
            if replicas and (verdict := replicas.verdict(news.digests)):
                news.verdicts.append((0, verdict))
        for rank, verdict in news.verdicts:
            self.publish(verdict, rank)

    def publish(self, verdict: Verdict, rank: int = 0) -> None:
        if self._is_new(verdict):
            self._published.setdefault(_key_of(verdict), set()).update(verdict.parameters)
            host, reporter = self._host, self._reporter
            position = host.position(host.batch_idx if host.phase == "train" else None)
            position["rank"] = rank
            self._metrics.flush()
            finding = messages.describe(verdict, self._roster.everything(), position)
            reporter.react(reporter.report(finding))

    def _is_new(self, verdict: Verdict) -> bool:
        published = self._published.get(_key_of(verdict))
        return published is None or not published.issuperset(verdict.parameters)


def _merged(lower: _News, higher: _News) -> _News:
    known = {(_key_of(verdict), *verdict.parameters) for _, verdict in lower.verdicts}
    added = [(n, v) for n, v in higher.verdicts if (_key_of(v), *v.parameters) not in known]
    digests = sorted(lower.digests | higher.digests, key=lambda digest: digest is not None)
    return _News(lower.verdicts + added, set(digests[:2]))


def _key_of(verdict: Verdict) -> tuple[object, ...]:
    return verdict.reason, *((verdict.site.file, verdict.site.line) if verdict.site else ())
