# ensemble run examples/hello.yaml
name: hello
stages:
  - name: greet
    tasks:
      - name: first
        command: echo "hello from CPU $ENSEMBLE_CPUS" > "$SHARED/first.txt"
      - name: second
        command: echo "hello from CPU $ENSEMBLE_CPUS" > "$SHARED/second.txt"
  - name: collect
    tasks:
      - name: both
        command: cat
        arguments: [$SHARED/first.txt, $SHARED/second.txt]
