"""A report as JUnit XML, for a CI system: one test case for each finding."""

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from losscheck.report import Finding, Report, answer, printable, shortfalls
from losscheck.report.text import describe_finding

# CI systems show a skip as green, so too little evidence must be an error.
_TAGS = {"fail": "failure", "error": "error", "inconclusive": "error"}
_PROPERTIES = {"verdict", "engine", "engine_version", "acceptance_rate"}


def to_junit(report: Report) -> str:
    root = Element("testsuites", name="losscheck")
    name = printable(f"losscheck {report.kind} {report.subject}")
    suite = SubElement(root, "testsuite", name=name, time=f"{report.seconds:.3f}")
    properties = SubElement(suite, "properties")
    facts = report.model_dump(include=_PROPERTIES, exclude_none=True)
    for fact, value in (facts | report.environment).items():
        SubElement(properties, "property", name=printable(fact), value=printable(str(value)))
    tags = _TAGS | ({"warning": "failure"} if report.strict else {})
    seen: dict[tuple[str, str], int] = {}
    for finding in _findings(report):
        key = str(finding.details.get("subject", report.subject)), finding.label
        seen[key] = seen.get(key, 0) + 1  # CI systems merge cases of one name
        case = _case(suite, key[0], finding.label + f" ({seen[key]})" * (seen[key] > 1))
        if tag := tags.get(finding.verdict):
            detail = SubElement(case, tag, type=finding.verdict, message=printable(finding.message))
        else:
            detail = SubElement(case, "system-out")
        detail.text = describe_finding(finding)
    for item in report.untested:
        case = _case(suite, report.subject, f"untested: {item.partition(': ')[0]}")
        SubElement(case, "skipped", message=printable(item))
    SubElement(suite, "system-out").text = printable("\n".join(report.notes))
    suite.set("tests", str(len(suite.findall("testcase"))))
    for count, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode() + "\n"


def _findings(report: Report) -> Iterator[Finding]:
    """Also what the verdict takes from the coverage, or from there being no result at all."""
    found = [*report.findings]
    found += [each for each in shortfalls(report.coverage) if each not in found]
    yield from found
    if report.verdict == "inconclusive" and not any(each.verdict in _TAGS for each in found):
        message = answer.NOTHING_JUDGED
        yield Finding(check="verdict", verdict=report.verdict, message=message)


def _case(suite: Element, subject: str, name: str) -> Element:
    return SubElement(suite, "testcase", classname=printable(subject), name=printable(name))
