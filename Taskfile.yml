version: "3"

vars:
  RUN: '{{if eq OS "windows"}}python{{else}}python3{{end}} bootstrap.py'

tasks:
  setup:
    desc: Make or refresh .venv
    cmd: "{{.RUN}}"

  test:
    desc: Run the tests
    cmd: "{{.RUN}} pytest {{.CLI_ARGS}}"

  lint:
    desc: Check style, types and the import rules
    cmds:
      - "{{.RUN}} ruff check"
      - "{{.RUN}} ruff format --check"
      - "{{.RUN}} mypy"
      - "{{.RUN}} lint-imports --no-cache"

  bench:
    desc: Time artifacts against their peers, and the commands themselves
    cmds:
      - "{{.RUN}} python benchmarks/peers.py resnet resnet18 distilbert"
      - "{{.RUN}} python benchmarks/commands.py"

  tune-zoo:
    desc: Tune the built-in models into the shipped logs
    cmd: "{{.RUN}} python scripts/tune_zoo.py {{.CLI_ARGS}}"

  build:
    desc: Build the wheel and the source archive into dist/
    cmd: "{{.RUN}} python -m build"
