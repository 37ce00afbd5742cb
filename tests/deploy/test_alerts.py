"""Prometheus's own evaluation of the alert rules, on made-up series with a sample each minute."""

import subprocess

import pytest
import yaml

from tests.support.chart import RULES, tool
from ucm.store import drops

ALERTS = {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
RISES, BEGINS_AT_ONE, OLD = "0x80 1x10", "_x80 1x10", "1x90"
DROPS = [(tier, reason) for tier, reasons in drops.REASONS.items() for reason in reasons]

# The alert that fires after 90 minutes, if any, and the series that make it do so.
CASES = [
    *(
        (None if values in (OLD, "0x90") else alert, {series: values})
        for values in (RISES, BEGINS_AT_ONE, OLD, "0x90")
        for alert, series in [
            ("UcmRecheckFailed", "recheck_mismatches_total{"),
            ("UcmAuditFailed", "audit_mismatches_total{"),
            ("UcmLoadsFailed", 'load_failures_total{reason="copy_error",'),
            ("UcmPagesDropped", 'dropped_pages_total{tier="host",reason="queue_full",'),
            ("UcmPagesLeftOut", 'dropped_pages_total{tier="disk",reason="budget",'),
        ]
    ),
    *(
        (
            "UcmPagesLeftOut" if reason in drops.INTENDED else "UcmPagesDropped",
            {f'dropped_pages_total{{tier="{tier}",reason="{reason}",': RISES},
        )
        for tier, reason in DROPS
    ),
    ("UcmTierOff", {'tier_healthy{tier="remote",': "1x80 0x10"}),
    (None, {'tier_healthy{tier="remote",': "1x88 0 1"}),
    ("UcmTierErrors", {'tier_errors_total{tier="disk",': "0+1x90"}),
    (None, {'tier_errors_total{tier="disk",': "0x76 1x13"}),
    (
        "UcmHitsCutShort",
        {'misses_total{reason="timeout",': "0+6x90", "requests_total{": "0+100x90"},
    ),
    (None, {'misses_total{reason="timeout",': "0+4x90", "requests_total{": "0+100x90"}),
    (None, {'misses_total{reason="new",': "0+90x90", "requests_total{": "0+100x90"}),
]


def promtool(*arguments):
    run = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    if run.returncode:
        pytest.fail(run.stdout + run.stderr, pytrace=False)


def test_the_rules_are_well_formed():
    promtool("check", "rules", "--lint-fatal", RULES)


def test_each_alert_fires_for_its_cause_and_for_nothing_else(tmp_path):
    assert {alert for alert, _ in CASES} == {*ALERTS, None}
    series = [
        {"series": f'ucm:{name}instance="{number}",pod="p"}}', "values": values}
        for number, (_, inputs) in enumerate(CASES)
        for name, values in inputs.items()
    ]
    firing = [
        {"labels": f'{{alertname="{alert}",instance="{number}"}}', "value": 1}
        for number, (alert, _) in enumerate(CASES)
        if alert
    ]
    query = 'count by (alertname, instance) (ALERTS{alertstate="firing",pod="p"})'
    check = {"expr": query, "eval_time": "90m", "exp_samples": firing}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")
