format_version: 2
complete: true
config:
  seed: 1
shards: 1
