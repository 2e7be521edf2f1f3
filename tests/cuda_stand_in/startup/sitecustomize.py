"""Python imports this as it starts, in each process that inherits the stand-in's environment."""

from tests.cuda_stand_in import activation

activation.arm()
