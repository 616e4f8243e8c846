version: "2"

run:
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: exported
        - name: package-comments
        - name: error-naming
        - name: error-return
        - name: indent-error-flow
        - name: receiver-naming
        - name: var-naming

formatters:
  enable:
    - gofumpt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/mq/mq

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
