name: stored
resource: {resource: local.localhost, cpus: 8, gpus: 4, launch_method: fork}
on_failure: stop_pipeline
pipelines:
  - name: "case-{{n}}"
    sweep: {n: ["007", "1.10"]}
    stages:
      - name: run
        tasks:
          - {name: solver, command: "echo {{n}} $ENSEMBLE_RANK >> out.txt", ranks: 2, gpus_per_rank: 1, upload_input_data: [in.txt], copy_output_data: ["out.txt > $SHARED/out-{{n}}.txt"]}
          - {name: flaky, command: 'test "$ENSEMBLE_ATTEMPT" = 2', retries: 1, retry_pause: 0.1}
          - {name: small, command: echo, arguments: ["{{n}}"], sandbox: false}
  - name: broken
    stages:
      - tasks:
          - {name: repaired, command: echo hello, upload_input_data: [case > input]}
          - {name: unwanted, command: "true"}
          - {name: slow, command: sleep 60, timeout: 0.5}
      - tasks: [{name: skipped, command: "true", rank_groups: [{ranks: 1, cores_per_rank: 2}, {ranks: 2, gpus_per_rank: 0.5}]}]
