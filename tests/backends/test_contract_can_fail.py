"""The contract and stress suites catch backends that are broken on purpose."""

import re

import pytest

CAUGHT_BY = {
    "drops_the_offset": "test_kinds::test_a_slice_keeps_its_offset",
    "copies": "test_kinds::test_an_exportable_kind_is_one_memory_in_both_processes",
    "leaks_an_fd": "test_leases::test_sharing_leaks_nothing",
    "does_not_wait": (
        "test_whole_imports::test_an_import_waits_for_what_was_enqueued_before_the_export"
    ),
    "claims_readonly": "test_kinds::test_readonly_is_enforced_or_refused",
    "claims_exportable": "test_kinds::test_an_exportable_kind_is_one_memory_in_both_processes",
    "denies_exportable": "test_kinds::test_what_is_declared_not_exportable_does_not_export",
}


def contract(python, backend, *rules, suite="xipc.contract", **env):
    """pytest refuses to run if any of these rules does not exist."""
    cases = [f"{suite}.{rule}" for rule in rules] or [suite]
    arguments = ["-q", "-x", "-p", "no:cacheprovider", "--pyargs", *cases]
    return python("-m", "pytest", *arguments, f"--xipc-backend={backend}", **env)


@pytest.mark.parametrize(("fault", "rule"), CAUGHT_BY.items())
def test_a_broken_backend_is_caught(python, install, fault, rule):
    result = contract(python, "outside", rule, **install(outside=f"broken_backends:{fault}"))
    assert result.returncode == 1, result.stdout
    assert re.search(f"^FAILED .*::{rule.partition('::')[2]}", result.stdout, re.MULTILINE)


def test_an_error_in_the_background_is_caught(python, install):
    env = install(outside="broken_backends:raises_on_free")
    rule = "test_giving_back::test_empty_cache_unmaps_and_frees_at_once_what_nobody_uses"
    result = contract(python, "outside", rule, **env)
    assert result.returncode == 1
    assert "xipc logged an error" in result.stdout


def test_the_same_rules_pass_without_the_faults(python, install):
    rules = sorted(set(CAUGHT_BY.values()))
    result = contract(python, "outside", *rules, **install(outside="broken_backends:sound"))
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(("name", "why"), [("absent", "not installed"), ("idle", "no device")])
def test_a_named_backend_that_is_unusable_fails(python, install, name, why):
    result = contract(python, name, **install(idle="broken_backends:no_devices"))
    assert result.returncode not in (0, 5)
    assert why in result.stdout


@pytest.mark.parametrize(
    ("fault", "finding"), [("leaks_an_fd", "it began with"), ("copies", "has wrong bytes")]
)
def test_the_crash_harness_finds_leaks_and_wrong_bytes(python, install, fault, finding):
    env = install(outside=f"broken_backends:{fault}")
    rule = "test_crashes::test_a_kill_is_survived"
    result = contract(python, "outside", rule, suite="xipc.stress", **env)
    assert result.returncode == 1
    assert re.search(f"^E .*{finding}", result.stdout, re.MULTILINE), result.stdout
