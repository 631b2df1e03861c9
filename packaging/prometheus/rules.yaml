groups:
  - name: arachne
    rules:
      # For each program, over all machines: cores wanted for each core held, or 0 if it has all that it
      # wants. One that holds none counts as holding half a core.
      - record: arachne_core_shortage
        expr: |
          sum by (name) (arachne_arbiter_client_demand_cores)
            / clamp_min(sum by (name) (arachne_arbiter_client_granted_cores), 0.5) > 1
          or 0 * sum by (name) (arachne_arbiter_client_demand_cores)
