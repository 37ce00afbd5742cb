# Prometheus rules for ucm. Name this file under `rule_files`, or set `monitoring.rules` in the chart.
#
# increase() cannot see what a server counted before its first scrape, and the first recheck can come
# that early. So the rules for rare events also take a series that is new and above 0.
groups:
  - name: ucm
    rules:
      - alert: UcmRecheckFailed
        expr: |
          sum without (dp_rank, attn_dp_rank, tp_rank) (
            increase(ucm:recheck_mismatches_total[1h]) > 0
            or (ucm:recheck_mismatches_total > 0 unless ucm:recheck_mismatches_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "A hit on {{ $labels.instance }} differed from the KV that the engine computes."
          description: >-
            Answers may have been wrong. Look for equal=False in the log. `ucm status` names the
            namespace, and `ucm clear --namespace` deletes its pages.

      - alert: UcmAuditFailed
        expr: |
          sum without (dp_rank, attn_dp_rank, tp_rank) (
            increase(ucm:audit_mismatches_total[1h]) > 0
            or (ucm:audit_mismatches_total > 0 unless ucm:audit_mismatches_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "Pages reached the GPU of {{ $labels.instance }} with wrong bytes."
          description: The copy path or the memory is faulty. Run `ucm doctor` there.

      - alert: UcmLoadsFailed
        expr: |
          sum without (dp_rank, attn_dp_rank, tp_rank) (
            increase(ucm:load_failures_total[15m]) > 0
            or (ucm:load_failures_total > 0 unless ucm:load_failures_total offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: "Copies to the GPU of {{ $labels.instance }} failed ({{ $labels.reason }})."
          description: SGLang fails those requests, and vLLM recomputes them. Look for load_failed in the log.

      - alert: UcmTierOff
        expr: ucm:tier_healthy == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} is off."
          description: The log gives the cause. If it is the host tier, the server runs without ucm.

      - alert: UcmTierErrors
        expr: increase(ucm:tier_errors_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} keeps having errors."
          description: Read the warnings in the log, and run `ucm check`.

      - alert: UcmPagesDropped
        expr: |
          increase(ucm:dropped_pages_total{reason!~"budget|declined|cleared|suspended"}[15m]) > 0
          or (
            ucm:dropped_pages_total{reason!~"budget|declined|cleared|suspended"} > 0
            unless ucm:dropped_pages_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} did not get some pages ({{ $labels.reason }})."
          description: They will miss. The reasons are under "Pages that are not stored" in docs/observing.md.

      # A busy host may always be at its write budget, so send this to no pager.
      - alert: UcmPagesLeftOut
        expr: |
          increase(ucm:dropped_pages_total{reason=~"budget|declined|cleared|suspended"}[15m]) > 0
          or (
            ucm:dropped_pages_total{reason=~"budget|declined|cleared|suspended"} > 0
            unless ucm:dropped_pages_total offset 15m
          )
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} leaves pages out of its {{ $labels.tier }} tier on purpose ({{ $labels.reason }})."
          description: They will miss. The reasons are under "Pages that are not stored" in docs/observing.md.

      - alert: UcmHitsCutShort
        expr: |
          sum without (dp_rank, attn_dp_rank, reason) (rate(ucm:misses_total{reason=~"timeout|tier_error"}[10m]))
            / sum without (dp_rank, attn_dp_rank) (rate(ucm:requests_total[10m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests on {{ $labels.instance }} lose a hit to a late or failed read."
          description: Compare the tiers' speeds in `ucm status`, and read the warnings in the log.
