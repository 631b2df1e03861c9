# For the configuration of prometheus-adapter. It offers the series of rules.yaml to autoscalers.
externalRules:
  - seriesQuery: arachne_core_shortage
    resources: {namespaced: false}
    metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
