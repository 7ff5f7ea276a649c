# Example alerting rules, for a scrape job named queue-bridge. docs/http.md has the scrape config.
# Every server reports the whole store, so the rules take the maximum over servers.
groups:
  - name: queue-bridge
    rules:
      - alert: BridgeServerDown
        expr: up{job="queue-bridge"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: BridgeStoreDown
        expr: bridge_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} gets no answer from the store, so the other alerts are blind"

      - alert: BridgeRuleNotMoving
        expr: max by (rule) (bridge_rule_state{state=~"outage|stalled|stopped"}) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The rule {{ $labels.rule }} is not moving; the console says why"

      - alert: BridgeMessagesHeld
        expr: max by (rule) (bridge_rule_held) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The rule {{ $labels.rule }} has left {{ $value }} unreadable messages at its source"

      - alert: BridgeMessagesSkippedOrOrphaned
        expr: max by (alert, subject) (bridge_alert_open{alert=~"skipped|orphaned"}) == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.subject }} has {{ $labels.alert }} messages; `queue-bridge status` says what to do"

      - alert: BridgeDeadLetters
        expr: max by (queue) (bridge_queue_dead) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has {{ $value }} dead letters"

      - alert: BridgeOldMessage
        expr: max by (queue) (bridge_queue_oldest_seconds) > 3600
        labels: { severity: warning }
        annotations:
          summary: "A message has waited in {{ $labels.queue }} for {{ $value | humanizeDuration }}"

      - alert: BridgeBacklogGrowing
        expr: max by (queue) (deriv(bridge_queue_backlog[15m]) > 0 and bridge_queue_backlog > 10000)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The backlog of {{ $labels.queue }} keeps growing"

      - alert: BridgeRuleLeftPaused
        expr: max by (rule) (bridge_rule_state{state="paused"}) == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "The rule {{ $labels.rule }} has been paused for hours"

      - alert: BridgeIntakeRefusing
        expr: sum by (queue) (rate(bridge_intake_requests_total{status="503"}[5m])) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The intake cannot take messages for {{ $labels.queue }}"
