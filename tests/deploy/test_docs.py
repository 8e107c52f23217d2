"""What the manual names exists, and what exists is in the manual. test_manual.py runs its code."""

import ast
import inspect
import re
import shlex

import click
import pytest

import weighthost
from manual import PAGES, ROOT, blocks, prose
from weighthost._cli.main import main as weightctl
from weighthostd.command import main as weighthostd
from weighthostd.config.parse import _schema

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@every_page
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    pages = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")]
    assert [page for page in pages if f"]({page}) |" not in prose("README.md")] == []


def parse(command, words):
    """Raises as the real command would for a wrong option or argument, but runs nothing."""
    if not isinstance(command, click.Group):
        return command.make_context(command.name, words)
    context = click.Context(command, allow_interspersed_args=False)
    _, (name, *rest), _ = command.make_parser(context).parse_args(words)
    return parse(command.get_command(context, name), rest)


def test_every_command_line_is_accepted():
    commands = {"weightctl": weightctl, "weighthostd": weighthostd}
    scripts = "".join(code for page in PAGES for kind, code in blocks(page) if kind == "sh")
    lines = re.findall(r"(?:^|& |=\S+ )(weightctl|weighthostd)\b([^&|\n]*)", scripts, re.MULTILINE)
    assert len(lines) > 30
    for name, rest in lines:
        parse(commands[name], shlex.split(rest, comments=True))


def words_of(command):
    """Its long options, its subcommands, and theirs."""
    for parameter in command.params:
        yield from (each for each in parameter.opts if each.startswith("--"))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield name
            yield from words_of(command.get_command(context, name))


def keys_of(schema):
    for key, value in schema.items():
        yield key
        inner = value[1] if isinstance(value, tuple) else value
        yield from keys_of(inner if isinstance(inner, dict) else {})


def missing(words, *pages):
    quoted = " ".join(re.findall(r"`([^`]+)`", "".join(prose(f"docs/{each}") for each in pages)))
    return set(words) - set(re.findall(r"[\w-]+", quoted))


def test_every_command_option_and_key_is_described():
    assert not missing(words_of(weightctl), "reference.md", "recipes.md", "clusters.md")
    assert not missing(words_of(weighthostd), "operating.md")
    assert not missing(keys_of(_schema("")), "operating.md")


def test_the_reference_has_every_function_with_its_parameters():
    listed = dict(re.findall(r"`(\w+)\(([^`]*)\)`", prose("docs/reference.md"))[::-1])
    public = {name: getattr(weighthost, name) for name in weighthost.__all__}
    functions = {name: each for name, each in public.items() if inspect.isfunction(each)}
    for name, function in functions.items():
        written = set(re.findall(r"\b[a-z_]+\b", listed[name]))
        assert written == set(inspect.signature(function).parameters), name
    members = [*dir(weighthost.Model), *dir(weighthost.Client)]
    errors = [name for name in public if name.endswith("Error")]
    assert not missing([name for name in members + errors if name[0] != "_"], "reference.md")


def test_the_metrics_are_those_of_the_table(daemon):
    served = re.findall(r"^# TYPE (weighthost_\w+)", daemon.client.metrics(), re.MULTILINE)
    served = {name for name in served if not name.endswith("_created")}
    assert served == set(re.findall(r"`(weighthost_\w+)`", prose("docs/operating.md")))


def test_troubleshooting_quotes_real_messages():
    files = [*ROOT.glob("client/**/*.py"), *ROOT.glob("daemon/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    symptoms = re.findall(r"^\| (.+?) \|", prose("docs/troubleshooting.md"), re.MULTILINE)
    quotes = "…".join(re.findall(r"`([^`]+)`", " ".join(symptoms))).split("…")
    assert len(quotes) > 30
    assert [quote for quote in quotes if quote.strip() not in source] == []
