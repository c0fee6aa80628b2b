"""docs/verdict.schema.json is true of the verdicts that wedgewatch gives."""

import json

import msgspec
import pytest
from harness import ROOT, cli
from jsonschema import Draft202012Validator

import wedgewatch
from wedgewatch.evidence import verdict as types

SCHEMA = json.loads((ROOT / "docs/verdict.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
SPECIMENS = sorted(path.parent for path in ROOT.glob("specimens/*/expected.json"))


def verdict_on(path):
    return json.loads(msgspec.json.encode(wedgewatch.triage(path)))


def assert_valid(verdict):
    VALIDATOR.validate(verdict)
    # What the schema can say only in words.
    ids = [process["id"] for process in verdict["processes"]]
    named = {
        *verdict["culprit_ids"],
        *(each for process in verdict["processes"] for each in process["waits_on"]),
    }
    assert len(ids) == len(set(ids)) and named <= set(ids)
    assert verdict["culprits"] == sorted(verdict["culprits"])


def test_the_schema_is_a_json_schema():
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize(
    ("part", "struct"),
    [
        (None, types.Verdict),
        ("process", types.ProcessVerdict),
        ("difference", types.Difference),
        ("side", types.Side),
    ],
)
def test_the_schema_has_every_key_and_every_closed_set(part, struct):
    described = (SCHEMA["$defs"][part] if part else SCHEMA)["properties"]
    fields = msgspec.inspect.type_info(struct).fields
    assert described.keys() == {field.encode_name for field in fields}
    for field in fields:
        if isinstance(field.type, msgspec.inspect.LiteralType):
            assert set(described[field.encode_name]["enum"]) == set(field.type.values)


@pytest.mark.parametrize("folder", SPECIMENS, ids=lambda folder: folder.name)
def test_the_verdict_on_each_specimen_is_valid(folder):
    assert_valid(verdict_on(folder))


def test_the_verdicts_on_other_tools_files_are_valid(shared_data):
    folders = [
        *shared_data.glob("engines/*/*/"),
        *shared_data.glob("flight-recorder/*/"),
        shared_data / "kernel-log",
    ]
    verdicts = [verdict_on(folder) for folder in folders if folder.is_dir()]
    for verdict in verdicts:
        assert_valid(verdict)
    assert any(process["rank"] is None for verdict in verdicts for process in verdict["processes"])


def test_what_the_command_prints_and_what_an_alarm_stored_are_valid():
    printed = json.loads(cli("triage", ROOT / "specimens/case-cache-drift", "--json").stdout)
    assert_valid(printed)
    assert printed["first_difference"]["sides"]
    assert_valid(json.loads((ROOT / "tests/formats/format-1/specimen/verdict.json").read_text()))


@pytest.mark.parametrize(
    "change",
    [
        {"verdict": "hung"},
        {"verdict": "healthy"},
        {"culprits": ["2"]},
        {"schema": 2},
        {"processes": [{"id": "a"}]},
    ],
    ids=str,
)
def test_the_schema_refuses_a_wrong_verdict_but_not_a_new_key(change):
    verdict = verdict_on(ROOT / "specimens/demo-deadlock")
    assert VALIDATOR.is_valid(verdict | {"added_later": 1}) and not VALIDATOR.is_valid(verdict | change)
