"""`python -m fastdeploy_rocm.entrypoints.openai.api_server`, which is `fastdeploy serve`."""

import sys

from fastdeploy_rocm.entrypoints.cli.main import main

if __name__ == "__main__":
    sys.argv[1:1] = ["serve"]
    sys.exit(main())
