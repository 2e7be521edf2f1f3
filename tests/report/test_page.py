import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from lightning_precision_guard import Check, Culprit, Limit, Report, Site
from lightning_precision_guard._report.page import as_fragment, as_page
from lightning_precision_guard._report.records import Event


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_every_part_of_the_report(report):
    page = Parsed(as_page(report))
    expected = [
        "differs from FP32",
        "TF32 was emulated",
        report.message,
        "vamp_score runs in FP32",
        "scores.py:48",
        "50    return (torch.linalg.inv(c00)",
        report.skipped[0],
        "-1e+18",
        "Loss (signed log scale)",
        "Metric error",
        "2.3% of the run's time",
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1",
    ]
    assert [part for part in expected if part not in page.text] == []
    assert page.tags.count("svg") == 1
    assert as_page(report) == as_page(report)


def test_the_page_runs_and_fetches_nothing(report):
    html = as_page(report)
    page = Parsed(html)
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("src", "href")))
    assert not re.search(r"://|url\((?!#)|@import", html)


def test_two_fragments_share_no_id_and_each_defines_those_it_uses(report):
    fragments = [as_fragment(report), as_fragment(report)]
    ids = [[value for name, value in Parsed(html).attributes if name == "id"] for html in fragments]
    assert len({*ids[0], *ids[1]}) == 2 * len(ids[0])
    assert set(re.findall(r'(?:href="|url\()#(\w+)', fragments[0])) == set(ids[0])


def test_the_page_adds_no_fix_to_that_of_the_warning(report):
    report.culprits.append(Culprit("f", "/site-packages/lib.py", 1))
    assert "strict_f" not in Parsed(as_page(report)).text


@pytest.mark.parametrize("render", [as_page, as_fragment])
def test_the_lines_at_fault_are_highlighted_and_excuses_given(render, located):
    html = render(located)
    marked = [Parsed(line).text for line in re.findall("<mark>(.*?)</mark>", html)]
    assert marked == [*(f"{site.line}{site.source}" for site in located.sites), f"80        {located.sites[0].source}"]
    expected = [
        "model.py:80, matmul",
        located.sites[0].reason,
        "81        coefficients",
        "98% of the matmul",
        "step 8, gradient error 45%: rounding the weights",
        "val_acc passed: 3 of 512 near ties",
    ]
    text = Parsed(html).text
    assert [part for part in expected if part not in text] == []


def test_every_excused_point_has_its_reason_although_the_table_is_short():
    checks = [Check(step, "train", grad_error=0.2, limits={"gradient": Limit(1, f"<{step}>")}) for step in range(20)]
    text = Parsed(as_fragment(Report(checks=checks))).text
    assert all(f"20%: <{step}>" in text for step in range(20))


@pytest.mark.parametrize(("target", "fix"), [("lib.f", 'strict_functions=["lib.f"]'), (None, "with strict_fp32():")])
def test_the_page_does_not_advise_decorating_installed_code(target, fix):
    text = Parsed(as_page(Report(True, culprits=[Culprit("f", "/site-packages/lib.py", 1, target=target)]))).text
    assert fix in text
    assert "decorate" not in text


@pytest.mark.parametrize("render", [as_page, as_fragment])
def test_names_and_source_stay_text(render, report):
    text = '"></svg></pre><mark>{{ 6 * 7 }}&amp;'
    check = Check(0, text, 1.0, 1.0, metric_errors={text: 1.0}, format=text, limits={text: Limit(2, text)})
    state = replace(report.state, device_name=text, environment={text: text})
    culprit = Culprit(text, text, 1, "module", text, text)
    report = Report(True, [check, check], [text], [culprit], text, [Event(0, text, text)], state)
    page = Parsed(render(replace(report, sites=[Site(text, 1, text, text, text)])))
    assert page.tags.count("mark") == 2
    assert page.text.count(text) == page.text.count("<mark>") > 10


def test_the_styles_of_a_fragment_stay_inside_it(report):
    html = report._repr_html_()
    (style,) = re.findall(r"<style>(.*?)</style>", html, re.DOTALL)
    selectors = [selector.strip() for rule in re.findall(r"([^{}]+)\{", style) for selector in rule.split(",")]
    assert selectors
    assert all(selector.startswith(".lpg-report") for selector in selectors)
    assert not {"html", "head", "body"} & set(Parsed(html).tags)


def test_a_page_without_checks_says_so_and_draws_nothing():
    page = Parsed(as_page(Report()))
    assert "Nothing was checked" in page.text
    assert ("class", "lpg-unsure") in page.attributes
    assert "svg" not in page.tags
    assert "emulated" not in page.text


def test_a_single_check_is_drawn_on_the_page_and_not_in_a_notebook():
    report = Report(checks=[Check(0, "train", 1.0, 1.0)])
    assert "svg" in Parsed(as_page(report)).tags
    assert "svg" not in Parsed(as_fragment(report)).tags
