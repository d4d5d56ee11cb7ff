"""Findings and records as TensorBoard events, for the Text tab and the Guard tab."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary, SummaryMetadata
from tensorboard.util.tensor_util import make_tensor_proto

from lightning_guard.findings.fields import json_safe
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import render
from lightning_guard.findings.store import to_line, to_record

PLUGIN_NAME = "lightning_guard"


def finding_summary(finding: Finding) -> Summary:
    """Return a finding under tags of its own, because TensorBoard samples within a tag."""
    # The checksum keeps two findings apart where the clock is too coarse to.
    name = f"{finding.time}_{finding.check}_{finding.cause}_{zlib.crc32(to_line(finding)):08x}"
    # Indented, it is a Markdown code block that no character of the user's can close.
    text = "".join(f"    {line}\n" for line in render(finding).splitlines())
    summary = record_summary(f"findings/{name}", to_record(finding))
    summary.value.append(_value(f"guard/findings/{name}", "text", text))
    return summary


def record_summary(name: str, record: Mapping[str, Any]) -> Summary:
    """Return JSON for the Guard tab. Only a tag's last record is sure to survive sampling."""
    text = json.dumps(json_safe(record), allow_nan=False, separators=(",", ":"))
    return Summary(value=[_value(f"{PLUGIN_NAME}/{name}", PLUGIN_NAME, text)])


def _value(tag: str, plugin: str, text: str) -> Summary.Value:
    metadata = SummaryMetadata(
        plugin_data=SummaryMetadata.PluginData(plugin_name=plugin), data_class=DATA_CLASS_TENSOR
    )
    return Summary.Value(tag=tag, metadata=metadata, tensor=make_tensor_proto([text.encode()]))
