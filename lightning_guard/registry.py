"""The checks. `Guard`, the command line, the reports and the tab all follow from this table."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A check's public class in `hosts/trainer/callbacks.py`, and its title in the tab."""

    callback: str
    title: str


# In the order in which they get an event. The gradient is probed before a NaN can end the batch,
# and an update that a NaN calls off is not judged.
CHECKS = {
    "gradient": Entry("GradientMeanCheck", "Gradient mean"),
    "anomaly": Entry("AnomalyLocator", "Anomalies"),
    "update": Entry("UpdateCheck", "Updates"),
    "learning": Entry("LearningCheck", "Learning"),
    "progress": Entry("ProgressCheck", "Progress"),
    "memory": Entry("MemoryTracker", "Memory"),
}
