"""A sample of the zoo with the device's own TF32 and autocast. ``make gpu-check`` runs more."""

import pytest

from tests.zoo.running import evaluate

pytestmark = pytest.mark.gpu


def test_a_fault_is_named_and_cured():
    assert evaluate("chamfer_distance", device="cuda").problems == []


def test_a_deep_network_is_silent():
    assert evaluate("ok_deep_resnet", "tf32", device="cuda").problems == []
