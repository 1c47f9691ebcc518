"""The tutorials run, the examples are valid, and the reference matches the code."""

import importlib
import pkgutil
import re
import runpy
import shlex
import textwrap
import tomllib
from itertools import takewhile
from typing import Annotated, Literal, get_args

import pytest
import typer.main
from pydantic import BaseModel, Field, PositiveInt

import forechart
import reference_pages
from forechart import registry
from forechart.cli.commands import app
from forechart.pipeline.templates import template
from forechart.service.config import Config
from forechart.study.section import GAP, Duration, OneOrMore, Section, duration_or, validated
from forechart.study.tasks import TaskSettings
from forechart.tasks.redaction.condition import Condition
from support import REPOSITORY, command, hour, write_files

DOCS = REPOSITORY / "docs"
PAGES = [*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")]
BLOCK = re.compile(r"(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("name", ["forecast", "outcome", "screening", "python", "own-model", "warehouse"])
def test_a_tutorial(name, request, tmp_path, monkeypatch):
    if name in ("forecast", "outcome"):
        (tmp_path / "data").symlink_to(request.getfixturevalue("open_data"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    variables = {"__name__": "tutorial"}
    for file, language, text in BLOCK.findall((DOCS / "tutorials" / f"{name}.md").read_text()):
        if file:
            assert len(text.splitlines()) < 60
            if name == "forecast":  # only that it runs is tested, so it need not learn much
                text = text.replace("epochs = 5", "epochs = 1").replace("top_codes = 10", "top_codes = 2")
                text = text.replace('"lab", ', '"procedure", ')
            (tmp_path / file).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(text, variables)
        elif language == "toml":
            assert text in (tmp_path / "north.toml").read_text()
        else:
            for program, *arguments in map(shlex.split, text.replace("\\\n", "").splitlines()):
                if program == "python":
                    runpy.run_path(str(REPOSITORY / arguments[0]))
                elif program == "export":
                    monkeypatch.setenv(*arguments[0].split("=", 1))
                else:
                    code, printed = command(*arguments)
                    assert code == 0, printed
    reports = list(tmp_path.glob("runs/*/report.html"))
    assert reports
    if name == "outcome":
        table = (reports[0].parent / "tables" / "results.tex").read_text()
        assert "3-fold cross-validation" in table
        assert len(re.findall(r"^trees & 0\.\d{3} ", table, re.MULTILINE)) == 2
    if name == "warehouse":
        assert [len(reports), sum("is synthetic" in report.read_text() for report in reports)] == [3, 3]


@pytest.mark.usefixtures("without_figures")
def test_a_model_a_task_and_a_source_each_cost_a_module_and_a_line(tmp_path, monkeypatch):
    page = (DOCS / "methods/architecture.md").read_text()
    for file, _, text in BLOCK.findall(page):
        (tmp_path / file).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for table, name, target in re.findall(r'this line to `(\w+)`: `"(\w+)": "forechart\.\w+\.(.*?)"`', page):
        monkeypatch.setitem(getattr(registry, table), name, target)
    beds, readings = ["patient,visit,arrived,left"], ["patient,taken,filed,sign,value"]
    for patient in range(80):
        is_long = patient % 2
        beds.append(f"{patient},v{patient},{hour(1)},{hour(300 if is_long else 60)}")
        readings += [f"{patient},{hour(at)},{hour(at + 1)},pulse,80" for at in range(2, 20, 2 if is_long else 6)]
    data = write_files(tmp_path / "data", beds="\n".join(beds), readings="\n".join(readings))
    study = {
        "data": {"format": "bedside", "path": data},
        "task": {"kind": "long_stay", "days": 5, "redact": "ipv"},
        "models": {"count": {"family": "event_count"}},
    }
    run = forechart.run(study, tmp_path / "run")
    assert run.metrics.filter(model="count", split="held_out", metric="auroc")["value"].item() == 1
    assert forechart.predict(run.model("count"), data).height == 80


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        for field in annotation.model_fields.values():
            yield from sections_in(field.annotation)
    else:
        for part in get_args(annotation):
            yield from sections_in(part)


@pytest.mark.parametrize(
    ("settings", "pages"),
    [
        (forechart.Study, ["study.md", "table-mappings.md"]),
        (Config, ["service-settings.md"]),
        (Condition, ["conditions.md"]),
    ],
)
def test_every_key_has_a_description_that_the_reference_shows(settings, pages):
    text, sections = "".join((DOCS / "reference" / page).read_text() for page in pages), set(sections_in(settings))
    if settings is forechart.Study:
        kinds = map(pkgutil.resolve_name, [*registry.TASKS.values(), *registry.FAMILIES.values()])
        sections = sections.union(*map(sections_in, kinds)) - {TaskSettings}  # each kind describes itself
    for section in sections:
        for key, field in section.model_fields.items():
            assert re.fullmatch(r"[A-Z].*\.", field.description or ""), f"{section.__name__}.{key} needs a description"
            assert re.search(rf"`{key}`.*\n +{re.escape(field.description)}", text), f"{section.__name__}.{key}"


@pytest.mark.parametrize("page", reference_pages.PAGES, ids=lambda page: page.name)
def test_the_generated_reference_matches_the_code(page):
    text = page.read_text()
    assert text == reference_pages.regenerated(text), "Run `make docs`, and commit the pages that it rewrites."


def test_the_reference_gives_each_keys_real_type_and_default():
    class Example(Section):
        delay: Duration = Field("3h", description="One.")
        folds: int | None = Field(None, ge=2, le=20, description="Two.")
        at: Annotated[tuple[Annotated[str, duration_or("discharge")], ...], OneOrMore] = Field(description="Three.")
        size: PositiveInt | Literal["all"] = Field("all", description="Four.")

    assert reference_pages.key_entries(Example) == [
        '- **`at`** (one or more durations or `"discharge"`; required)<br>\n  Three.',
        '- **`delay`** (duration; default `"3h"`)<br>\n  One.',
        "- **`folds`** (integer from 2 to 20)<br>\n  Two.",
        '- **`size`** (integer above 0 or `"all"`; default `"all"`)<br>\n  Four.',
    ]


def test_the_command_reference_has_every_command():
    text = (DOCS / "reference/commands.md").read_text()
    assert re.findall(r"<!-- generated: command (\w+)", text) == list(typer.main.get_command(app).commands)


def test_the_python_reference_has_every_public_name():
    text = (DOCS / "reference/python.md").read_text()
    assert sorted(re.findall(r"^::: [\w.]*\.(\w+)$", text, re.MULTILINE)) == sorted(forechart.__all__)


def blocks_of(page, language):
    fences = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(text) for _, text in fences]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_in_the_docs_parses(page):
    commands = typer.main.get_command(app).commands
    lines = "".join(blocks_of(page, "(?:sh|bash|console|text)")).replace("\\\n", "")
    for name, rest in re.findall(r"(?:^|^\$ |-m |/|&& )forechart ([a-z]+)(.*)", lines, re.MULTILINE):
        if page.name != "commands.md":  # whose lines are generated, and are patterns
            words = shlex.split(rest, comments=True)
            commands[name].make_context(name, list(takewhile(lambda word: word not in ("|", ">", "&&", "&"), words)))
    # A command in a sentence may be incomplete, so only its name and options are checked.
    for name, rest in re.findall(r"`forechart ([a-z]+)([^`]*)`", page.read_text()):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= {*options, "--help"}, f"forechart {name}{rest}"


def whole_files(given):
    """Yield the settings files of which a block may be a part, each with its class and the least that it lacks."""
    client, service = {"issuer": "ehr", "keys": "keys.json"}, {"model": "model"}
    yield Config, {"timezone": "UTC", "clients": client, "services": {"one": service}, **given}
    yield Condition, {"name": "condition", **{key: value for key, value in given.items() if key != "extend"}}
    if "outcome" in given:
        given = {"task": given}
    data = {"format": "tables", **({} if "url" in given.get("data", {}) else {"path": "data"}), **given.get("data", {})}
    for kind in registry.TASKS:
        yield forechart.Study, {**given, "data": data, "task": {"kind": kind, **given.get("task", {})}}


def problems_of(text):
    """Return nothing if a block is valid as a part of some settings file, or else what is wrong with it in each."""
    problems = []
    # A draft has gaps for its user to fill in.
    for settings, whole in whole_files(tomllib.loads(text.replace(GAP, "filled"))):
        try:
            validated(settings, whole, folder=DOCS, source=settings.__name__)
            return []
        except forechart.StudyError as error:
            problems.append(error.problem)
    return problems


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_toml_block_in_the_docs_is_valid(page):
    for block in blocks_of(page, "toml"):
        is_a_list_of_alternatives = block.count("outcome = ") > 1
        for text in re.split(r"\n(?=outcome = )", block) if is_a_list_of_alternatives else [block]:
            assert problems_of(text) == [], text


@pytest.mark.parametrize("text", ["[task]\ntop_code = 5", "[fhir]\npage_size = 0", '[data]\nlab_delay = "soon"'])
def test_a_faulty_block_would_be_found(text):
    assert problems_of(text)


def test_the_service_template_is_valid(tmp_path):
    config = validated(Config, tomllib.loads(template("service")), folder=tmp_path, source="")
    assert config.services["support"].silent


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
