"""A job of two ranks that shards its models in the ways that the arguments name."""

import sys

from tests.distributed.scenes_sharded import scenes_for
from tests.distributed.stage import perform

if __name__ == "__main__":
    perform(scenes_for(sys.argv[1:]))
