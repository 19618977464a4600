name: stored
resource: {resource: local.localhost}
tasks:
  - {name: prepare, command: "true", sandbox: false}
  - name: case-{{n}}
    sweep: {file: cases.csv}
    after: prepare
    command: echo E={{value}} >log
    creates: [log]
    results: {energy: {file: log, match: 'E=(\S+)'}}
  - name: scan-{{x}}-{{mode}}
    sweep: {x: {from: 0.5, to: 1.5, step: 0.5}, mode: [a, b]}
    command: echo {{x}} {{mode}}
    sandbox: false
  - {name: table, after: case-*, command: 'cut -d, -f5- "$ENSEMBLE_AFTER" >table.csv', creates: [table.csv]}
