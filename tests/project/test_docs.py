import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import lightning_precision_guard
from lightning_precision_guard import cli
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_ENTRY_POINT = """each_entry_point_sets_the_policy_and_logs_it each_entry_point_warns_unmarked_and_is_silent_marked
    each_entry_point_sets_the_policy_and_logs_it each_entry_point_warns_unmarked_and_is_silent_marked
    each_entry_point_pins_the_culprit"""
# For each row of docs/support.md that says yes, the test behind each of its cells.
_SHARDED = """the_policy_is_set_and_logged a_mark_ends_the_fault the_policy_is_set_and_logged
    a_healthy_model_is_checked_in_silence_and_keeps_its_bits
    a_fault_that_shows_only_in_the_gradient_is_named_and_healed"""
SUPPORT = {
    "Trainer": """policy_holds_during_each_entry_point_only marked_training_has_the_bits_of_fp32 values_can_be_read_back
        fault_warns_once_and_health_never cure_is_announced_once_and_undone_at_the_end""",
    "Fabric": """the_policy_holds_from_setup_until_restore a_strict_option_gives_fp32s_bits watch_logs_both_curves
        a_fault_in_the_loss_is_found a_cure_is_announced_once_logged_and_undone""",
    "A plain loop, also under `torchrun`": """the_default_policy_allows_tf32_in_the_step_and_its_backward_only
        a_mark_by_name_ends_the_fault a_pin_cures_and_the_log_function_gets_both_curves
        a_healthy_loop_is_checked_in_silence_and_keeps_its_bits under_torchrun_a_fault_on_one_rank_is_cured_on_all""",
    "LightningCLI": _ENTRY_POINT,
    "`pytorch_lightning`": _ENTRY_POINT,
    "`lightning_fabric`": _ENTRY_POINT,
    "`torch.compile`": """the_policy_holds_in_a_compiled_model a_region_holds_and_the_code_around_it_stays_compiled
        each_entry_point_sets_the_policy_and_logs_it checks_compile_nothing_and_the_run_stays_compiled
        pin_cures_a_compiled_model_and_falls_back_in_one_graph""",
    "DDP, script": """only_rank_0_logs strict_functions_hold_on_every_rank only_rank_0_logs
        every_step_is_checked_and_training_is_bit_identical a_cure_is_the_same_on_every_rank""",
    "DDP, spawn and fork": """the_policy_is_set_in_the_children_and_logged
        a_pinned_run_has_the_bits_of_a_marked_one_without_the_shadow the_policy_is_set_in_the_children_and_logged
        the_parent_has_the_report the_parent_has_the_report""",
    "FSDP2": _SHARDED,
    "FSDP1": _SHARDED,
    "DeepSpeed, ZeRO-1 and 2": _SHARDED,
    "DeepSpeed, ZeRO-3": """the_policy_is_set_and_logged a_mark_ends_the_fault the_policy_is_set_and_logged
        zero3_has_its_loss_compared_and_its_gradient_named_as_unchecked the_gathers_of_zero3_get_no_blame""",
    "torchao's float8, emulated": """a_healthy_transformer_is_checked_in_silence_and_keeps_its_bits
        a_mark_keeps_a_layer_out_of_float8_without_a_guard
        a_healthy_transformer_is_checked_in_silence_and_keeps_its_bits
        a_recorded_loop_finds_the_layer_too the_layer_at_fault_is_named_and_kept_out_of_float8""",
}


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(samples, PAGES)], ids=lambda page: page.name)
def test_samples_run(page, monkeypatch):
    """The samples of a page run as one script, and each of their assertions is reached and holds."""
    source = "\n\n".join(samples(page))
    assertion = re.compile(r"^ *assert .*", re.MULTILINE)
    reached = set()

    def with_note(match):
        return match[0].replace("assert ", f"note_reached({match.start()}); assert ", 1)

    script = Path("sample.py").resolve()
    script.write_text(assertion.sub(with_note, source), encoding="utf-8")
    monkeypatch.setattr(sys, "argv", [script.name])
    torch.manual_seed(0)
    runpy.run_path(str(script), {"note_reached": reached.add}, run_name="__main__")
    assert [match[0] for match in assertion.finditer(source) if match.start() not in reached] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_the_readme_leads_to_each_page(page):
    assert f"](docs/{page.name})" in read("README.md")


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in (lightning_precision_guard, cli) for name in module.__all__]
)
def test_public_name_exists_and_is_documented(module, name):
    assert getattr(module, name).__doc__
    assert f"::: {module.__name__}.{name}" in read("docs/api.md").splitlines()


@pytest.mark.parametrize("option", inspect.signature(lightning_precision_guard.PrecisionGuard).parameters)
def test_each_option_has_a_row(option):
    assert f"\n| `{option}` |" in read("docs/configuration.md")


def test_each_yes_of_the_support_page_has_a_test():
    table = re.search(r"^\| \| Policy.*?\n\n", read("docs/support.md"), re.DOTALL | re.MULTILINE)[0]
    rows = [[cell.strip(" ¹²³") for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()[2:]]
    assert {cell for _, *cells in rows for cell in cells} == {"yes", "no", "untested"}
    claims = {name: cells.count("yes") for name, *cells in rows if "yes" in cells}
    assert claims == {name: len(tests.split()) for name, tests in SUPPORT.items()}

    source = "".join(map(read, (ROOT / "tests").rglob("test_*.py")))
    defined = set(re.findall(r"^def test_(\w+)", source, re.MULTILINE))
    assert [test for tests in SUPPORT.values() for test in tests.split() if test not in defined] == []
