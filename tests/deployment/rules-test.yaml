rule_files: [../../packaging/prometheus/rules.yaml]
tests:
  - input_series:
      - {series: 'arachne_arbiter_client_demand_cores{name="short",instance="a"}', values: "4"}
      - {series: 'arachne_arbiter_client_granted_cores{name="short",instance="a"}', values: "2"}
      - {series: 'arachne_arbiter_client_demand_cores{name="short",instance="b"}', values: "2"}
      - {series: 'arachne_arbiter_client_granted_cores{name="short",instance="b"}', values: "2"}
      - {series: 'arachne_arbiter_client_demand_cores{name="content"}', values: "3"}
      - {series: 'arachne_arbiter_client_granted_cores{name="content"}', values: "3"}
      - {series: 'arachne_arbiter_client_demand_cores{name="starved"}', values: "1"}
      - {series: 'arachne_arbiter_client_granted_cores{name="starved"}', values: "0"}
    promql_expr_test:
      - expr: arachne_core_shortage
        exp_samples:
          - {labels: 'arachne_core_shortage{name="short"}', value: 1.5}
          - {labels: 'arachne_core_shortage{name="content"}', value: 0}
          - {labels: 'arachne_core_shortage{name="starved"}', value: 2}
