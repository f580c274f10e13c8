version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gocritic
    - gocyclo
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      # An error from these means nothing once what was read or written has been checked.
      exclude-functions: [(*github.com/schollz/progressbar/v3.ProgressBar).Exit]
    gocyclo:
      min-complexity: 25
    revive:
      enable-default-rules: true
      rules:
        # Field names are the keys of meshctl's JSON, which says Id.
        - name: var-naming
          arguments: [[ID, CPU]]
    staticcheck:
      checks: [all, -ST1003]
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/meshd-project/meshd]
