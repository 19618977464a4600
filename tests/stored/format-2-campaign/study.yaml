name: stored
resource: {resource: local.localhost}
tasks:
  - name: md-{{T}}
    sweep: {T: [290, 300]}
    templates: [deck]
    command: cat deck > log
    creates: [log]
    results: {word: {file: log, match: '^(\w+)'}, seen: {file: log, match: 'temperature (\d+)'}}
    metadata: {model: eam}
    max_running: 1
  - {name: table, command: ./table.sh, after: md-*, after_at_least: 1, creates: [table.csv]}
  - {name: quiet, command: echo second, sandbox: false}
