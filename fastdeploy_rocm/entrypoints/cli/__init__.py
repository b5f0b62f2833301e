"""The `fastdeploy` command."""
