"""A job of two ranks. Lightning starts the second one by running this script again."""

from tests.distributed import scenes_ddp
from tests.distributed.stage import perform

if __name__ == "__main__":
    perform(scenes_ddp.SCENES)
