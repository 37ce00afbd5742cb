"""The dashboard, alerts and manual name real metrics. tests/e2e/test_logs.py checks the values."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.chart import RULES
from ucm.telemetry.metrics import METRICS, PREFIX

ROOT = Path(__file__).resolve().parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana/ucm.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
QUERIES += [item["query"] for item in DASHBOARD["templating"]["list"] if item["type"] == "query"]
QUERIES += [rule["expr"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
NAME = re.compile(rf"{PREFIX}(\w+)")


def series():
    """Every name that Prometheus will see, with its type and labels."""
    found = {}
    for name, (kind, labels, _) in METRICS.items():
        if kind == "histogram":
            found[f"{name}_bucket"] = ("counter", {*labels, "le"})
            found |= {f"{name}_{end}": ("counter", set(labels)) for end in ("sum", "count")}
        else:
            found[name] = (kind, set(labels))
    return found


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_names_real_metrics_and_labels(query):
    names = NAME.findall(query)
    assert names and set(names) <= series().keys()
    grouped = {label for by in re.findall(r"by \((.*?)\)", query) for label in by.split(", ")}
    for name in names:
        kind, labels = series()[name]
        assert grouped <= labels | {"instance", "model_name"}
        assert bool(re.search(rf"(rate|increase)\({PREFIX}{name}\b", query)) == (kind == "counter")


def test_the_manual_lists_every_metric_and_no_other():
    named = set(NAME.findall((ROOT / "docs/observing.md").read_text()))
    assert METRICS.keys() <= named <= METRICS.keys() | series().keys()


def test_one_sick_rank_shows_although_a_healthy_one_reports_later(tmp_path):
    from prometheus_client.multiprocess import MultiProcessCollector

    report = """
import sys
from ucm.store import TierStats
from ucm.telemetry.metrics import RankMetrics
metrics = RankMetrics({"dp_rank": 0, "attn_dp_rank": 0, "tp_rank": 0}, False, model_name="m")
remote = TierStats(healthy=sys.argv[1] == "well")
metrics.tiers({"host": TierStats(healthy=True), "remote": remote}, {})
"""
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for state in ("sick", "well"):
        subprocess.run([sys.executable, "-c", report, state], env=env, check=True)
    families = MultiProcessCollector(None, str(tmp_path)).collect()
    (health,) = [family for family in families if family.name == "ucm:tier_healthy"]
    found = {(s.labels["model_name"], s.labels["tier"]): s.value for s in health.samples}
    assert found == {("m", "host"): 1, ("m", "remote"): 0}
